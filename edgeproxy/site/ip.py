"""IP addresses as packets and the kernel have them. No I/O."""

from functools import lru_cache
from ipaddress import ip_address

from edgeproxy.cluster.records import Family

_AF_INET, _AF_INET6 = 2, 10  # linux/socket.h


def socket_family(family: Family) -> int:
    return _AF_INET6 if family == 6 else _AF_INET


@lru_cache(maxsize=1024)  # The same few addresses recur in every probe, and parsing one is slow.
def packed(address: str) -> bytes:
    return ip_address(address).packed


def unpacked(address: bytes) -> str:
    return str(ip_address(address))
