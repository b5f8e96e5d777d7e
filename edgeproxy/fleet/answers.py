"""What is read of an agent's report. It is little, so that agents of earlier and later releases fit."""

from typing import Generic, TypeVar

from msgspec import Raw, Struct

from edgeproxy.admin.reports import ProblemReport


class Source(Struct, frozen=True):
    connected: bool
    age_seconds: float | None


class Peer(Struct, frozen=True):
    name: str
    health: str


class Gateway(Struct, frozen=True):
    address: str
    state: str


class Site(Struct, frozen=True):
    peers: tuple[Peer, ...] = ()
    gateways: tuple[Gateway, ...] = ()


class Status(Struct, frozen=True):
    version: str
    ready: bool
    source: Source
    services: dict[str, int]
    site: Site | None
    problems: list[ProblemReport]


class Finding(Struct, frozen=True):
    check: str
    result: str
    message: str = ""
    remedy: str = ""


class Diagnosis(Struct, frozen=True):
    findings: list[Finding]


Report = TypeVar("Report", Status, Diagnosis)


class Answer(Struct, Generic[Report], frozen=True):
    node: str
    group: str | None
    report: Report
    whole: Raw  # As the agent printed it.
