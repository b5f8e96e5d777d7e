"""From an address back to its names."""

from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

from edgeproxy.cluster.records import Key
from edgeproxy.dns.message import Name, is_valid
from edgeproxy.dns.services import label_of
from edgeproxy.scope.choice import Pool, ScopedService
from edgeproxy.scope.view import ViewReader

MAX_SERVICES = 256  # That one reverse lookup reads. It bounds the work where a pod backs thousands.

_HEX_DIGITS = frozenset("0123456789abcdef")


def address_of(name: Name) -> str | None:
    """The address that a whole reverse name spells, in canonical form."""
    if len(name) == 6 and name[4:] == ("in-addr", "arpa"):
        with suppress(ValueError):
            return str(IPv4Address(".".join(name[3::-1])))
    if len(name) == 34 and name[32:] == ("ip6", "arpa") and _HEX_DIGITS.issuperset(name[:32]):
        return str(IPv6Address(int("".join(name[31::-1]), 16)))
    return None


def changed_addresses(old: ScopedService | None, new: ScopedService | None) -> tuple[list[str], list[str]]:
    """The addresses that have a name before a change, and after it. Unchanged pools are left out of both."""
    return _addresses(old, new), _addresses(new, old)


def _addresses(scoped: ScopedService | None, other: ScopedService | None) -> list[str]:
    unchanged = set(map(id, _named_pools(other)))
    pools = (pool for pool in _named_pools(scoped) if id(pool) not in unchanged)
    ready = (each.address for pool in pools for each in pool.endpoints if each.ready)
    return [*scoped.service.cluster_ips, *ready] if scoped else []


def _named_pools(scoped: ScopedService | None) -> tuple[Pool, ...]:
    return scoped.pools if scoped and scoped.service.type != "ExternalName" else ()


class ReverseIndex:
    """Which Services have each address: the only thing that DNS stores for every endpoint."""

    def __init__(self) -> None:
        # The strings are the view's own, and a lone Service needs no list: about 40 bytes an address.
        self._services: dict[str, Key | list[Key]] = {}

    def update(self, key: Key, went: list[str], came: list[str]) -> None:
        """A Service is listed under an address as often as it has it, as when that is in two slices."""
        services = self._services
        for address in went:
            held = services.pop(address)
            if isinstance(held, list):
                held.remove(key)
                services[address] = held if len(held) > 1 else held[0]
        for address in came:
            earlier = services.get(address)
            if isinstance(earlier, list):
                earlier.append(key)
            else:
                services[address] = [earlier, key] if earlier else key

    def names_of(self, address: str, view: ViewReader, origin: Name) -> list[Name]:
        """A ClusterIP's Service alone, or else every endpoint's name, those with a hostname first."""
        held = self._services.get(address, [])
        ranked: list[tuple[int, Name]] = []
        for key in sorted(set(held))[:MAX_SERVICES] if isinstance(held, list) else [held]:
            scoped, service_name = view.services[key], (key[1], key[0], "svc", *origin)
            if address in scoped.service.cluster_ips:
                ranked = [(0, service_name)]
                break
            ranked += (
                (not endpoint.hostname, (label_of(endpoint), *service_name))
                for pool in scoped.pools
                for endpoint in pool.endpoints
                if endpoint.ready and endpoint.address == address
            )
        return [name for _, name in sorted(set(ranked)) if is_valid(name)]
