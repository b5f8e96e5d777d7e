"""Which addresses the gateway Services ask of this group, and which of them may be had. No I/O."""

import ipaddress
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Key, Service

MAX_ADDRESSES = 32  # For one group. Each is a VRRP router, which speaks twice a second.
MAX_PER_SERVICE = 8  # For one group.


class Claims(Struct, frozen=True):
    by_address: dict[str, tuple[Service, ...]] = {}  # Oldest first.
    refusals: dict[Key, list[str]] = {}


def is_gateway(service: Service) -> bool:
    return service.type == "LoadBalancer" and service.load_balancer_class == names.GATEWAY


def entries_for(annotation: str, group: str) -> tuple[list[str], list[str]]:
    """The group's addresses as written, and the entries that cannot be read. Its name beats `*`."""
    entries = [each.strip() for each in annotation.split(",") if each.strip()]
    pairs = [[part.strip() for part in each.split("=", 1)] for each in entries if "=" in each]
    own, common = ([address for name, address in pairs if name == wanted] for wanted in (group, "*"))
    return list(dict.fromkeys(own or common)), [each for each in entries if "=" not in each]


def claims_of(
    services: Iterable[Service], group: str, cidrs: Sequence[str], reserved: Mapping[str, str]
) -> Claims:
    """`reserved` says of some addresses whose they are."""
    by_address: dict[str, tuple[Service, ...]] = {}
    refusals: dict[Key, list[str]] = {}
    for service in sorted(services, key=lambda each: (each.created, each.key)):
        written, unreadable = entries_for(service.annotations.get(names.GATEWAY_ADDRESSES, ""), group)
        told = [f"{each[:80]!r} is not GROUP=ADDRESS" for each in unreadable[:MAX_PER_SERVICE]]
        if len(written) > MAX_PER_SERVICE:
            told.append(f"only the first {MAX_PER_SERVICE} addresses of a group are used")
        for text in written[:MAX_PER_SERVICE]:
            try:
                address = _checked(text, cidrs, reserved)
                if service not in by_address.get(address, ()):
                    _check_room(service, address, by_address)
                    by_address[address] = (*by_address.get(address, ()), service)
            except ValueError as error:
                told.append(str(error))
        if told:
            refusals[service.key] = told
    return Claims(by_address, refusals)


def router_ids(addresses: Collection[str]) -> dict[str, int]:
    """Members must agree on these even if one has missed a change, so they follow from the addresses."""
    ids: dict[str, int] = {}
    for address in sorted(addresses, key=lambda each: (":" in each, each)):
        # An IPv6 address often ends like its IPv4 twin.
        wanted = (int(ipaddress.ip_address(address)) + 128 * (":" in address)) % 255 + 1
        while wanted in ids.values():
            wanted = wanted % 255 + 1
        ids[address] = wanted
    return ids


def _checked(text: str, cidrs: Sequence[str], reserved: Mapping[str, str]) -> str:
    try:
        address = ipaddress.ip_address(text if "%" not in text else "")
    except ValueError:
        raise ValueError(f"{text[:80]!r} is not an IP address") from None
    special = address.is_multicast or address.is_loopback or address.is_unspecified or address.is_link_local
    if special or address.is_reserved:
        raise ValueError(f"{address} is not an address that a host on a LAN can have")
    if not any(address in ipaddress.ip_network(cidr) for cidr in cidrs):
        allowed = ", ".join(cidrs) or "it is not set"
        raise ValueError(f"{address} lies outside the agent's --gateway-cidr ({allowed})")
    if whose := reserved.get(str(address)):
        raise ValueError(f"{address} is {whose}")
    return str(address)


def _check_room(service: Service, address: str, by_address: Mapping[str, tuple[Service, ...]]) -> None:
    if address not in by_address and len(by_address) >= MAX_ADDRESSES:
        raise ValueError(f"{address} would be more than the {MAX_ADDRESSES} addresses that a group can have")
    ports = {(port.port, port.protocol) for port in service.ports}
    for older in by_address.get(address, ()):
        if clash := sorted(ports & {(port.port, port.protocol) for port in older.ports}):
            port, protocol = clash[0]
            raise ValueError(
                f"{protocol} port {port} of {address} belongs to the older Service {'/'.join(older.key)}"
            )
