"""IP addresses and datagrams, as the kernel has them. No I/O."""

from functools import lru_cache
from ipaddress import ip_address
from typing import NamedTuple

MEMBER_PORT = 4794  # UDP. The members of a group listen there for each other.
MAX_TTL = 255


class Sender(NamedTuple):
    address: str
    port: int
    ttl: int  # On arrival.


@lru_cache(maxsize=1024)  # The same few addresses recur in every probe, and parsing one is slow.
def packed(address: str) -> bytes:
    return ip_address(address).packed


def unpacked(address: bytes) -> str:
    return str(ip_address(address))
