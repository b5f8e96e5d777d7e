"""A NodeGroup's pool of gateway addresses."""

from collections.abc import Iterator
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from edgeproxy.cluster import names
from edgeproxy.hub.plan.objects import FieldError, Object, annotations_of

POOL_FIELD = f"metadata.annotations[{names.GATEWAY_POOL}]"
MAX_RANGES = 64


class Range(NamedTuple):
    family: int
    first: int
    last: int

    def address(self, number: int) -> str:
        return str(ip_address(number.to_bytes(4 if self.family == 4 else 16)))


class Pool(NamedTuple):
    ranges: tuple[Range, ...]

    def holds(self, text: str) -> bool:
        address = ip_address(text)
        family, number = address.version, int(address)
        return any(each.family == family and each.first <= number <= each.last for each in self.ranges)

    def overlaps(self, other: "Pool") -> bool:
        return any(
            ours.family == theirs.family and ours.first <= theirs.last and theirs.first <= ours.last
            for ours in self.ranges
            for theirs in other.ranges
        )

    def addresses(self, family: int) -> Iterator[str]:
        for each in self.ranges:
            if each.family == family:
                yield from map(each.address, range(each.first, each.last + 1))


def pool_of(group: Object) -> Pool | None:
    text = annotations_of(group).get(names.GATEWAY_POOL, "").strip()
    return parse_pool(text) if text else None


def parse_pool(text: str) -> Pool:
    words = [word.strip() for word in text.split(",")]
    if len(words) > MAX_RANGES:
        raise FieldError(POOL_FIELD, f"it has more than {MAX_RANGES} entries")
    return Pool(tuple(map(_parse_range, words)))


def _parse_range(word: str) -> Range:
    try:
        if "/" in word:
            network = ip_network(word)
            skip = int(network.num_addresses > 2)  # The first and the last may be the LAN's own.
            first, last = network[skip], network[-1 - skip]
        else:
            start, dash, end = word.partition("-")
            first, last = ip_address(start.strip()), ip_address((end if dash else start).strip())
    except ValueError:
        raise FieldError(POOL_FIELD, f"{word[:80]!r} is not an address, FIRST-LAST or a CIDR") from None
    if first.version != last.version or int(first) > int(last):
        raise FieldError(POOL_FIELD, f"{word[:80]!r} does not run from a lower address to a higher one")
    if any(each.is_multicast or each.is_loopback or each.is_unspecified for each in (first, last)):
        raise FieldError(POOL_FIELD, f"{word[:80]!r} holds addresses that no host on a LAN can have")
    return Range(first.version, int(first), int(last))
