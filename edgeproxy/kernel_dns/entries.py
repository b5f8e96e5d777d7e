"""The names of the zone that the program is told of. No I/O.

The program looks for the name that was asked, and then for its closest ancestor. So an entry also says
whether all names below it are in the map, in which case any other does not exist.
"""

from typing import NamedTuple

from edgeproxy.cluster.records import PROTOCOLS, Endpoint, Key
from edgeproxy.dns import services
from edgeproxy.dns.message import Name
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.view import ViewReader

# A Service with more endpoints in scope is left to Python, but for its ClusterIPs. That bounds the work of
# one change to a few milliseconds.
MAX_ENDPOINTS = 1000


class Entry(NamedTuple):
    addresses: tuple[str, ...] | None  # None: Python answers.
    whole_below: bool = False
    exists: bool = True


LEFT_TO_PYTHON = Entry(None)
_EMPTY = Entry((), whole_below=True)

# Names are relative to the zone. None stands for a name that must not be in the map.
Entries = dict[Name, Entry | None]

APEX: Entries = {
    ("svc",): _EMPTY,
    ("pod",): _EMPTY,
    ("dns",): LEFT_TO_PYTHON,
    ("dns-version",): LEFT_TO_PYTHON,
    (): Entry(None, whole_below=True),
}


def of_namespace(view: ViewReader, name: str) -> Entries:
    exists = view.store.namespace(name) is not None
    return {(name, "svc"): _EMPTY if exists else None, (name, "pod"): Entry(()) if exists else None}


def of_service(view: ViewReader, key: Key) -> Entries:
    """The Service's own name comes last, since it may say that the others are all there."""
    own = (key[1], key[0], "svc")
    if (scoped := view.services.get(key)) is None:
        return {own: None}
    service = scoped.service
    if service.type == "ExternalName":
        return {own: Entry(None, whole_below=True)}
    is_small = sum(len(pool.endpoints) for pool in scoped.pools) <= MAX_ENDPOINTS
    entries = _of_pods(view, scoped, own) if is_small else {}
    if not service.headless:
        entries[own] = Entry(service.cluster_ips, exists=bool(service.cluster_ips))
    elif is_small:
        entries |= {(f"_{each.lower()}", *own): LEFT_TO_PYTHON for each in PROTOCOLS}
        entries[own] = _of_ready([each for pool in scoped.winners() for each in pool.endpoints])
    else:
        entries[own] = LEFT_TO_PYTHON
    return entries


def _of_pods(view: ViewReader, scoped: ScopedService, own: Name) -> Entries:
    """Behind a ClusterIP, a pod with no hostname is left out: hardly anyone asks, and most pods are such."""
    endpoints = [each for pool in scoped.pools for each in pool.endpoints]
    if not (scoped.service.headless or any(each.hostname for each in endpoints)):
        return {}
    named: dict[str, list[Endpoint]] = {}
    for each in endpoints:
        named.setdefault(services.label_of(each), []).append(each)
    in_group = _named_without_group(view, named) if view.here.group else {}
    return {
        (label, *own): _of_ready(members)
        for label, members in (in_group | named).items()
        if not label.startswith("_")
    }


def _named_without_group(view: ViewReader, named: dict[str, list[Endpoint]]) -> dict[str, list[Endpoint]]:
    """The reverse of `services.group_members_named`: this group's `db-<group>-0` is also `db-0`."""
    group, found = view.here.group, {}
    for label, members in named.items():
        stem, _, ordinal = label.rpartition(f"-{group.lower()}-")
        if stem and ordinal.isascii() and ordinal.isdigit():
            found[f"{stem}-{ordinal}"] = [
                each for each in members if each.hostname and view.place(each.node).group == group
            ]
    return found


def _of_ready(endpoints: list[Endpoint]) -> Entry:
    addresses = tuple(dict.fromkeys(each.address for each in endpoints if each.ready))
    return Entry(addresses, whole_below=True, exists=bool(addresses))
