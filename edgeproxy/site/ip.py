"""IP addresses as packets and the kernel have them. No I/O."""

from functools import lru_cache
from ipaddress import ip_address


@lru_cache(maxsize=1024)  # The same few addresses recur in every probe, and parsing one is slow.
def packed(address: str) -> bytes:
    return ip_address(address).packed


def unpacked(address: bytes) -> str:
    return str(ip_address(address))
