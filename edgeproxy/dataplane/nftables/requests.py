"""The few requests that go to the kernel directly, because libnftables would read everything to make them."""

import struct

from edgeproxy.dataplane.backend import BackendError
from edgeproxy.host import netlink
from edgeproxy.host.netlink import ACK, DUMP, Netlink

# linux/netfilter/nfnetlink.h and nf_tables.h
NETLINK_NETFILTER, _SUBSYSTEM = 12, 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_DELETE_TABLE, _GET_CHAIN, _GET_SET, _GET_GENERATION = (_SUBSYSTEM << 8 | each for each in (2, 4, 10, 16))
TABLE_NAME, _SET_NAME, CHAIN_NAME = 1, 2, 3  # Attributes. Every kind of object has its table's name first.


def name_in(body: bytes, attribute: int) -> str:
    return netlink.read_text(netlink.unpack(body[4:]).get(attribute, b""))


def generation() -> bytes:
    """A value that changes with every nftables transaction in this namespace."""
    return _ask(_request(_GET_GENERATION, ACK))[0][:12]


def chain_names(domain: int, table: str) -> list[str]:
    found = _ask(_request(_GET_CHAIN, DUMP, domain, table))
    return [name_in(each, CHAIN_NAME) for each in found if name_in(each, TABLE_NAME) == table]


def set_names(domain: int, table: str) -> list[str]:
    """Maps too, but not the sets that are written inside a rule."""
    names = (name_in(each, _SET_NAME) for each in _ask(_request(_GET_SET, DUMP, domain, table)))
    return [name for name in names if not name.startswith("__")]


def delete_table(domain: int, table: str) -> bool:
    """Return whether it was there."""
    if not (chain_names(domain, table) or set_names(domain, table)):
        return False
    _ask(_request(_BATCH_BEGIN) + _request(_DELETE_TABLE, ACK, domain, table) + _request(_BATCH_END))
    return True


def _request(kind: int, flags: int = 0, domain: int = 0, table: str = "") -> bytes:
    named = netlink.pack({TABLE_NAME: netlink.text(table)}) if table else b""
    return netlink.request(kind, flags, struct.pack("!BBH", domain, 0, _SUBSYSTEM) + named)


def _ask(requests: bytes) -> list[bytes]:
    try:
        with Netlink(NETLINK_NETFILTER) as kernel:
            return kernel.exchange(requests)
    except FileNotFoundError:
        return []  # There is no such table.
    except OSError as error:
        raise BackendError(f"nftables does not answer: {error.strerror}") from error
