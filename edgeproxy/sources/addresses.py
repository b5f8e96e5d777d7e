"""Addresses, read as leniently as Kubernetes once stored them (KEP 4858), and made canonical."""

import ipaddress
import re
from socket import AF_INET, inet_ntop, inet_pton

_DOTTED = re.compile(r"(?:::ffff:)?(\d{1,8})\.(\d{1,8})\.(\d{1,8})\.(\d{1,8})", re.ASCII | re.IGNORECASE)
_MAPPED_PREFIX = 96  # The bits before the IPv4 address in ::ffff:a.b.c.d.


def canonical_address(text: str) -> str | None:
    """None if it is no address. Leading zeros are decimal, and IPv4-mapped IPv6 is IPv4."""
    try:
        return inet_ntop(AF_INET, inet_pton(AF_INET, text))  # Ten times quicker than `ipaddress`.
    except (OSError, ValueError):
        text = text.strip()
    if dotted := _DOTTED.fullmatch(text):
        octets = [int(octet) for octet in dotted.groups()]
        return ".".join(map(str, octets)) if max(octets) < 256 else None
    try:
        address = ipaddress.IPv6Address(text)
    except ValueError:
        return None
    return None if address.scope_id else str(address.ipv4_mapped or address)


def canonical_cidr(text: str) -> str | None:
    """None if it is no CIDR. Host bits are cleared."""
    written, _, length = text.strip().partition("/")
    address = canonical_address(written)
    if address is None or not (length.isascii() and length.isdecimal() and len(length) < 8):
        return None
    bits = int(length) - (_MAPPED_PREFIX if ":" in written and ":" not in address else 0)
    try:
        return str(ipaddress.ip_network((address, bits), strict=False))
    except ValueError:
        return None
