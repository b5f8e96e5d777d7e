"""Makes the kernel's addresses, neighbours, routes and rules equal to the entries wanted. Calls block."""

import struct
from collections.abc import Collection, Iterable
from contextlib import suppress

from msgspec import structs

from edgeproxy.dataplane.model import MAX_HOP_ID, WIREGUARD_RANGES
from edgeproxy.host.netlink import (
    ADDRESS,
    NEIGHBOUR,
    NEIGHBOUR_HEADER,
    ROUTE,
    ROUTE_HEADER,
    RULE,
    Netlink,
    read_u32,
    unpack,
)
from edgeproxy.host.rtnetlink import decode, encode
from edgeproxy.site.ip import unpacked
from edgeproxy.site.tunnel import entries
from edgeproxy.site.tunnel.entries import (
    BRIDGE,
    FIRST_TABLE,
    OWNER,
    PERMANENT,
    Address,
    Entry,
    Neighbour,
    Route,
    Rule,
)
from edgeproxy.site.tunnel.priorities import COUNT, USUAL, ForeignRule

_TYPES: dict[int, type[Entry]] = {ADDRESS: Address, NEIGHBOUR: Neighbour, ROUTE: Route, RULE: Rule}
_KINDS = {each: kind for kind, each in _TYPES.items()}
_OUR_FLAGS = {NEIGHBOUR: entries.SELF, ROUTE: entries.ONLINK, RULE: entries.INVERT}  # The rest tell of state.

# Other programs' entries may be thousands, so they are told from ours without being decoded.
_FRA_GOTO, _FRA_PRIORITY, _FRA_FWMARK, _FRA_TABLE, _FRA_FWMASK, _FRA_PROTOCOL = 4, 6, 10, 15, 16, 21
_FRA_DST = 1
_CLONED = 0x200  # The copy of a route in which the kernel notes a path's MTU.


class Reader:
    """Decoding is slow, so it remembers the messages of its last reading."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bytes], Entry] = {}

    def read(self, kernel: Netlink, rules: list[bytes], links: Collection[int]) -> set[Entry]:
        """Our entries: those among `rules`, and those on `links`."""
        found = [(RULE, body) for body in rules]
        for kind, family in ((ADDRESS, 0), (ROUTE, 0), (NEIGHBOUR, 0), (NEIGHBOUR, BRIDGE)) if links else ():
            request = bytes((family,)).ljust(8 if kind == ADDRESS else 12, b"\0")
            found += ((kind, body) for body in kernel.dump(kind, request))
        self._known = {
            each: self._known.get(each) or from_body(*each) for each in found if is_ours(*each, links)
        }
        return set(self._known.values())


def reconcile(kernel: Netlink, wanted: Iterable[Entry], present: set[Entry]) -> None:
    """What is new comes before the old goes, so that no packet finds a gap."""
    goal = dict.fromkeys(wanted)
    missing, extra = [entry for entry in goal if entry not in present], present - goal.keys()
    # A neighbour is deleted by its address alone, which would hit its replacement.
    neighbours = {entry for entry in extra if isinstance(entry, Neighbour) and entry.family != BRIDGE}
    _delete(kernel, neighbours)
    failure: OSError | None = None
    for entry in missing:
        try:
            kernel.new(*to_body(entry))
        except OSError as error:
            failure = error  # One node's odd address must not cost the others their hops.
    # A route whose source has changed was replaced just now, and deleting the old one would hit it.
    replaced = set(map(_without_source, missing))
    stale = [entry for entry in extra - neighbours if _without_source(entry) not in replaced]
    _delete(kernel, sorted(stale, key=lambda entry: not isinstance(entry, Rule)))
    if failure:
        raise failure


def to_body(entry: Entry) -> tuple[int, bytes]:
    """With its kind."""
    more = {"local": entry.address} if isinstance(entry, Address) else {}
    return _KINDS[type(entry)], encode(_KINDS[type(entry)], **structs.asdict(entry), **more)


def from_body(kind: int, body: bytes) -> Entry:
    message = decode(kind, body)
    message["flags"] &= _OUR_FLAGS.get(kind, 0)
    values = {name: message.get(name) for name in _TYPES[kind].__struct_fields__}
    if kind == NEIGHBOUR:
        values["state"] &= PERMANENT
    return _TYPES[kind](**{name: value for name, value in values.items() if value is not None})


def is_ours(kind: int, body: bytes, links: Collection[int]) -> bool:
    if kind == ROUTE:
        _, _, _, protocol, _, _, flags = ROUTE_HEADER.unpack_from(body)
        return protocol == OWNER and not flags & _CLONED
    if kind == RULE:
        return _is_our_rule(body)
    if kind == NEIGHBOUR and not NEIGHBOUR_HEADER.unpack_from(body)[2] & PERMANENT:
        return False
    # Links, addresses, neighbours and traffic control all name their link in the same place.
    return struct.unpack_from("I", body, 4)[0] in links


def read_foreign_rule(body: bytes) -> ForeignRule:
    attributes = unpack(body[ROUTE_HEADER.size :])  # A rule's header has the shape of a route's.
    priority, table, mark, mask = (
        read_u32(attributes, each) for each in (_FRA_PRIORITY, _FRA_TABLE, _FRA_FWMARK, _FRA_FWMASK)
    )
    return ForeignRule(priority, table, mark, mask, bool(ROUTE_HEADER.unpack_from(body)[-1] & entries.INVERT))


def names_owner(rule: bytes) -> bool:
    """Before Linux 4.17 no rule does, and a condition on the port is silently left out as well."""
    return _FRA_PROTOCOL in unpack(rule[ROUTE_HEADER.size :])


def _is_our_rule(body: bytes) -> bool:
    attributes = unpack(body[ROUTE_HEADER.size :])
    if _FRA_PROTOCOL in attributes:
        return attributes[_FRA_PROTOCOL][0] == OWNER
    rule = read_foreign_rule(body)
    jumps_ours = read_u32(attributes, _FRA_GOTO) == min(rule.priority, USUAL) + COUNT - 1
    to = f"{unpacked(attributes[_FRA_DST])}/{body[1]}" if _FRA_DST in attributes else ""
    return jumps_ours or to in WIREGUARD_RANGES or 0 <= rule.table - FIRST_TABLE <= MAX_HOP_ID


def _without_source(entry: Entry) -> Entry:
    return structs.replace(entry, prefsrc=None) if isinstance(entry, Route) else entry


def _delete(kernel: Netlink, unwanted: Iterable[Entry]) -> None:
    for entry in unwanted:
        with suppress(OSError):  # It has gone already, with something that it depended on.
            kernel.delete(*to_body(entry))
