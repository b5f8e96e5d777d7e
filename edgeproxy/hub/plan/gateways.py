"""Gateway addresses for the Services that name none, and every gateway Service's status.

The allocations live only in the Services' annotations, so they outlast the hub and go with the Service.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from edgeproxy.cluster import names
from edgeproxy.hub.names import ALLOCATED
from edgeproxy.hub.plan.objects import (
    Fault,
    FieldError,
    Object,
    annotations_of,
    condition,
    dig,
    is_deleted,
    name_of,
    seniority,
    some,
)
from edgeproxy.hub.plan.pools import Pool, pool_of

CONDITION = "edgeproxy.io/AddressesAllocated"
_FIELD = f"metadata.annotations[{names.GATEWAY_ADDRESSES}]"


class Allocation(NamedTuple):
    service: Object
    annotations: dict[str, str | None]  # A merge patch; empty if they are right.
    addresses: list[str] | None  # For the status. None: it is no gateway Service, so its status is not ours.
    automatic: bool = False
    fault: Fault | None = None


def is_gateway(service: Object) -> bool:
    return bool(dig(service, "spec", "loadBalancerClass") == names.GATEWAY)


def addresses_in(text: str) -> list[tuple[str, str]]:
    """(group, address) for each readable entry. The agents report the others."""
    found = []
    for entry in text.split(","):
        group, _, address = entry.partition("=")
        with suppress(ValueError):
            found.append((group.strip(), str(ip_address(address.strip().partition("%")[0]))))
    return found


def allocate(
    services: Iterable[Object], groups: Iterable[Object], nodes: Iterable[Object]
) -> list[Allocation]:
    ordered = sorted(services, key=seniority)
    allocator = _Allocator(groups)
    allocator.taken |= {each["address"] for node in nodes for each in dig(node, "status", "addresses") or ()}
    # An address stays taken until its release is written, or a crash could leave it with two Services.
    for service in ordered:
        for key in (names.GATEWAY_ADDRESSES, ALLOCATED):
            allocator.taken |= {address for _, address in addresses_in(annotations_of(service).get(key, ""))}
    return [allocator.plan(service) for service in ordered if not is_deleted(service)]


class _Allocator:
    """An address is given once in the whole cluster, since two groups may share a LAN."""

    def __init__(self, groups: Iterable[Object]) -> None:
        self.taken: set[str] = set()
        self._kept: set[str] = set()
        self._cursors: dict[tuple[Pool, int], Iterator[str]] = {}
        self._pools: dict[str, Pool | None] = {}  # None: it cannot be read.
        for group in sorted(groups, key=name_of):
            try:
                if pool := pool_of(group):
                    self._pools[name_of(group)] = pool
            except FieldError:
                self._pools[name_of(group)] = None

    def plan(self, service: Object) -> Allocation:
        annotations = annotations_of(service)
        text, written = annotations.get(names.GATEWAY_ADDRESSES, ""), annotations.get(ALLOCATED)
        if text.strip() and text != written:  # The user's own, or ours after an edit, which makes it theirs.
            given = list(dict.fromkeys(address for _, address in addresses_in(text)))
            patch: dict[str, str | None] = {} if written is None else {ALLOCATED: None}
            return Allocation(service, patch, given if is_gateway(service) else None)
        addresses = self._choose(service, dict(addresses_in(written or ""))) if is_gateway(service) else {}
        chosen = ", ".join(f"{group}={address}" for group, address in addresses.items()) or None
        unchanged = (text or None) == chosen == written
        patch = {} if unchanged else {names.GATEWAY_ADDRESSES: chosen, ALLOCATED: chosen}
        if not is_gateway(service):
            return Allocation(service, patch, None)
        return Allocation(service, patch, list(addresses.values()), True, self._shortage(addresses))

    def _choose(self, service: Object, before: dict[str, str]) -> dict[str, str]:
        families = [6 if each == "IPv6" else 4 for each in dig(service, "spec", "ipFamilies") or ["IPv4"]]
        chosen = {}
        for group, pool in self._pools.items():
            address = before.get(group)
            # A Service made from a copy of another has the same addresses, and the older one keeps them.
            if not address or address in self._kept or (pool and not pool.holds(address)):
                free = (self._next_free(pool, family) for family in families) if pool else ()
                address = next(filter(None, free), None)
            if address:
                chosen[group] = address
                self.taken.add(address)
                self._kept.add(address)
        return chosen

    def _next_free(self, pool: Pool, family: int) -> str | None:
        """The search of a pool goes on from where it last stopped, so a large pool costs no more."""
        cursor = self._cursors.setdefault((pool, family), pool.addresses(family))
        return next((address for address in cursor if address not in self.taken), None)

    def _shortage(self, addresses: dict[str, str]) -> Fault | None:
        if not self._pools:
            return Fault("NoPool", _FIELD, f"it names no address, and no NodeGroup has {names.GATEWAY_POOL}")
        lacking = [group for group in self._pools if group not in addresses]
        if empty := [group for group in lacking if self._pools[group]]:
            cause = f"the {names.GATEWAY_POOL} of {some(empty)} has no free address of this Service's family"
            return Fault("PoolExhausted", _FIELD, cause)
        if lacking:
            return Fault(
                "UnreadablePool", _FIELD, f"the {names.GATEWAY_POOL} of {some(lacking)} cannot be read"
            )
        return None


def status_patch(allocation: Allocation, service: Object, now: str) -> Object:
    """Empty if the status is right. `ipMode: Proxy` keeps other groups' proxies off each address."""
    patch: Object = {}
    if allocation.addresses is not None:
        ingress = [{"ip": address, "ipMode": "Proxy"} for address in allocation.addresses]
        if ingress != (dig(service, "status", "loadBalancer", "ingress") or []):
            patch["loadBalancer"] = {"ingress": ingress}
    before, wanted = condition(service, CONDITION), {}
    if allocation.automatic:
        fault = allocation.fault
        status = "False" if fault else "True"
        wanted = {
            "type": CONDITION,
            "status": status,
            "reason": fault.reason if fault else "Allocated",
            "message": fault.message if fault else "each group with a pool has an address",
            "lastTransitionTime": before["lastTransitionTime"] if before.get("status") == status else now,
        }
    if wanted != before:
        others = [each for each in dig(service, "status", "conditions") or () if each["type"] != CONDITION]
        patch["conditions"] = [*others, wanted] if wanted else others
    return patch
