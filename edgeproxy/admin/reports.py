"""What `status`, `services` and `explain` report. With `-o json` these are printed as they are."""

from typing import Literal, TypeAlias

from msgspec import Struct

from edgeproxy.site.status import FarPeerStatus, GatewayStatus, RendezvousStatus, SiteStatus

State: TypeAlias = Literal[
    "first-tier",  # Served by the first tier of its scope.
    "fallback",  # Served by a later one.
    "out-of-scope",  # It has usable endpoints, but the scope admits none of them.
    "no-endpoints",
    "external-name",
    "taken-over",  # kube-dns, whose queries the agent answers itself.
]


class ServiceSummary(Struct, frozen=True):
    namespace: str
    name: str
    scope: str
    state: State
    tier: str | None  # The winning one.
    kept: int
    total: int
    left_alone: str | None = None  # Why this agent programs no rules for it.


class ServiceList(Struct, frozen=True):
    node: str
    group: str | None
    services: list[ServiceSummary]


class EndpointVerdict(Struct, frozen=True):
    address: str
    pod: str | None
    node: str | None
    group: str | None  # None also for a Node that the agent has no need to watch.
    tier: str | None  # The first that admits it.
    kept: bool
    reason: str
    path: str | None = None  # To another member of the group, or to a WireGuard peer.


class Route(Struct, frozen=True):
    """One address and port, and what the kernel should do with a new flow to it."""

    frontend: str
    clients: Literal["all", "cluster", "outside"]
    action: str  # balance, refuse, drop, ignore, or answer: it goes to the agent's own DNS.
    targets: tuple[str, ...] = ()
    affinity_seconds: int = 0
    allowed_sources: tuple[str, ...] | None = None


class FindingReport(Struct, frozen=True):
    """Something that this node found out for itself, and that bears on the Service."""

    subject: str
    finding: str
    origin: str
    age_seconds: float


class Explanation(Struct, frozen=True):
    node: str
    group: str | None
    service: ServiceSummary
    scope_origin: str
    warnings: tuple[str, ...]
    endpoints: list[EndpointVerdict]
    routes: list[Route]
    dns: list[str] | None  # None under --no-dns.
    gateways: tuple[GatewayStatus, ...] = ()
    kernel_agrees: bool | None = None  # None if no agent was asked, or it could not look.
    findings: tuple[FindingReport, ...] = ()
    dns_in_kernel: bool | None = None  # Whether pods get `dns` from the kernel. None if no agent was asked.
    far_peers: tuple[FarPeerStatus, ...] = ()  # The endpoints' nodes that are reached through WireGuard.
    rendezvous: tuple[RendezvousStatus, ...] = ()  # Those on which their paths depend.


class ProblemReport(Struct, frozen=True):
    reason: str
    subject: str
    message: str


class SourceReport(Struct, frozen=True):
    description: str
    platform: str
    connected: bool
    from_cache: bool
    age_seconds: float | None  # Since the state was last known to be current.


class KernelDnsReport(Struct, frozen=True):
    why_off: str | None  # A flag, or why the program cannot be loaded.
    links: int  # Pods' links on which it answers.
    answers: int  # Since the agent started.


class Status(Struct, frozen=True):
    version: str
    node: str
    group: str | None
    ready: bool
    source: SourceReport
    backend: str | None
    dns_addresses: tuple[str, ...]
    objects: dict[str, int]  # By kind.
    services: dict[State, int]
    site: SiteStatus | None
    problems: list[ProblemReport]
    dns_kernel: KernelDnsReport | None = None  # None from an agent of an earlier release.
