"""The names that one Service owns, and their records. Nothing is stored: each is worked out from the view."""

import re
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from ipaddress import ip_address
from itertools import groupby, islice
from typing import TypeAlias

from edgeproxy.cluster.records import Endpoint, Service, ServicePort, SlicePort
from edgeproxy.dns import message as m
from edgeproxy.dns.message import Answer, Name, Record
from edgeproxy.scope.choice import Pool, ScopedService

TTL = 30  # As in kubeadm's Corefile.

# More than fit the largest reply, of 64 KiB. Stopping there bounds the work for a Service of any size.
MAX_ADDRESSES, MAX_SRV_RECORDS = 4200, 2400

Member: TypeAlias = tuple[Pool, Endpoint]
# What one SRV record stands for: a name with its addresses, and a port.
_Targets: TypeAlias = tuple[dict[Name, dict[str, None]], dict[tuple[Name, int], None]]

_ORDINAL = re.compile(r"(.+)-([0-9]+)")

EMPTY = Answer(flags=m.AA)  # The name exists, with no record of that type.


def label_of(endpoint: Endpoint) -> str:
    if endpoint.hostname:
        return endpoint.hostname.lower()
    dashed = endpoint.address.replace(".", "-").replace(":", "-")
    return dashed + "0" if dashed.endswith("-") else dashed


def alias_target(service: Service) -> Name | None:
    """Where an ExternalName points. None if that is no name, as with an IP address."""
    with suppress(ValueError):
        ip_address(service.external_name.removesuffix("."))
        return None
    target = m.name_of(service.external_name)
    return target if m.is_valid(target) else None


def ready_members(pools: Iterable[Pool]) -> list[Member]:
    return [(pool, endpoint) for pool in pools for endpoint in pool.endpoints if endpoint.ready]


def members_named(scoped: ScopedService, label: str) -> list[Member]:
    """In any tier, ready or not."""
    return [(pool, each) for pool in scoped.pools for each in pool.endpoints if label_of(each) == label]


def group_members_named(
    scoped: ScopedService, label: str, group: str, group_of: Callable[[str], str]
) -> list[Member]:
    """`db-0` stands for this group's `db-<group>-0`.

    The group goes into the asked name and never out of a pod's, where it might occur twice. The pod must
    also run in the group: in group `east`, `db-us-0` must not find group `us-east`'s `db-us-east-0`.
    """
    if not group or not (parts := _ORDINAL.fullmatch(label)):
        return []
    named = members_named(scoped, f"{parts[1]}-{group.lower()}-{parts[2]}")
    return [(pool, each) for pool, each in named if each.hostname and group_of(each.node) == group]


def service_answer(scoped: ScopedService, name: Name, depth: int, qtype: int) -> Answer | None:
    """For the Service's name with `depth` labels before it: none, `_proto`, or `_port._proto`.

    None means that the name does not exist, which never depends on the type.
    """
    service, own_name, wanted = scoped.service, name[depth:], name[:depth]
    if service.headless:
        pools = scoped.winners()
        if not depth:
            return members_answer(ready_members(pools), name, own_name, qtype)
        targets = _member_targets(ready_members(pools), own_name, wanted)
    elif not service.cluster_ips:
        return None
    elif not depth and qtype != m.SRV:
        return addresses_answer(name, service.cluster_ips, qtype)
    else:
        ports = {(own_name, port.port): None for port in service.ports if _matches(port, wanted)}
        targets = {own_name: dict.fromkeys(service.cluster_ips)}, ports
    if depth and not targets[1]:
        return None
    return _srv_answer(name, targets) if qtype == m.SRV and depth != 1 else EMPTY


def members_answer(members: list[Member], name: Name, service_name: Name, qtype: int) -> Answer | None:
    if not members:
        return None
    if qtype == m.SRV:
        return _srv_answer(name, _member_targets(members, service_name, ()))
    return addresses_answer(name, dict.fromkeys(endpoint.address for _, endpoint in members), qtype)


def addresses_answer(name: Name, addresses: Iterable[str], qtype: int) -> Answer:
    if qtype != m.A and qtype != m.AAAA:
        return EMPTY
    of_family = (each for each in addresses if (":" in each) == (qtype == m.AAAA))
    records = [m.address_record(name, each, TTL) for each in islice(of_family, MAX_ADDRESSES)]
    return Answer(m.NOERROR, tuple(records), flags=m.AA) if records else EMPTY


def _matches(port: ServicePort | SlicePort, wanted: Name) -> bool:
    if not wanted:
        return True
    return bool(port.name) and m.is_within((f"_{port.name.lower()}", f"_{port.protocol.lower()}"), wanted)


def _member_targets(members: list[Member], service_name: Name, wanted: Name) -> _Targets:
    addresses: dict[Name, dict[str, None]] = {}
    alive: dict[tuple[Name, int], None] = {}
    dead: dict[tuple[Name, int], None] = {}
    for pool, of_pool in groupby(members, key=lambda member: member[0]):
        ports = [(each.port, pool.looks_dead(each)) for each in pool.ports if _matches(each, wanted)]
        for _, endpoint in of_pool if ports else ():
            if len(alive) >= MAX_SRV_RECORDS:
                return addresses, alive
            if m.is_valid(target := (label_of(endpoint), *service_name)):
                addresses.setdefault(target, {})[endpoint.address] = None
                for port, looks_dead in ports:
                    if not looks_dead:
                        alive[target, port] = None
                    elif len(dead) < MAX_SRV_RECORDS:
                        dead[target, port] = None
    return addresses, alive or dead  # As for packets: if all look dead, the probes are not believed.


def _srv_answer(name: Name, targets: _Targets) -> Answer:
    addresses, ports = targets
    if not ports:
        return EMPTY
    weight = max(1, 100 // len(ports))
    records = [
        Record(name, m.SRV, TTL, (struct.pack("!3H", 0, weight, port), host))
        for host, port in islice(ports, MAX_SRV_RECORDS)
    ]
    hosts = dict.fromkeys(host for host, _ in ports) if len(ports) < MAX_SRV_RECORDS else {}
    glue = [m.address_record(host, address, TTL) for host in hosts for address in addresses[host]]
    return Answer(m.NOERROR, tuple(records), (), tuple(glue), m.AA)
