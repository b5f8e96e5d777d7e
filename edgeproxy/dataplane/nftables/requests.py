"""The few requests that go to the kernel directly, because libnftables cannot make them as we need them."""

import struct
from collections.abc import Mapping, Sequence

from edgeproxy.dataplane.backend import BackendError
from edgeproxy.host import netlink
from edgeproxy.host.netlink import ACK, CREATE, DUMP, Netlink

# linux/netfilter/nfnetlink.h and nf_tables.h
NETLINK_NETFILTER, SUBSYSTEM = 12, 10
BATCH_BEGIN, BATCH_END = 16, 17
_DELETE_TABLE, _GET_CHAIN, _GET_SET, _GET_GENERATION = (SUBSYSTEM << 8 | each for each in (2, 4, 10, 16))
TABLE_NAME, _SET_NAME, CHAIN_NAME = 1, 2, 3  # Attributes. Every kind of object has its table's name first.
_NEW_TABLE, _NEW_SET = (SUBSYSTEM << 8 | each for each in (0, 9))
_SET_FLAGS, _KEY_TYPE, _KEY_LENGTH, _DATA_TYPE, _SET_ID = 3, 4, 5, 6, 10
_IS_MAP, _VERDICT = 0x8, 0xFFFFFF00

# nft's number for each type, and the bytes that it takes in a concatenation (its include/datatype.h).
_TYPES = {"ipv4_addr": (7, 4), "ipv6_addr": (8, 16), "inet_proto": (12, 4), "inet_service": (13, 4)}
_TYPE_BITS = 6


def name_in(body: bytes, attribute: int) -> str:
    return netlink.read_text(netlink.unpack(body[4:]).get(attribute, b""))


def generation() -> int:
    """The kernel's count of nftables transactions in this namespace. It is unrelated to our generations."""
    return int.from_bytes(_ask(request(_GET_GENERATION, ACK))[0][8:12])


def chain_names(domain: int, table: str) -> list[str]:
    found = _ask(request(_GET_CHAIN, DUMP, domain, table))
    return [name_in(each, CHAIN_NAME) for each in found if name_in(each, TABLE_NAME) == table]


def set_names(domain: int, table: str) -> list[str]:
    """Maps too, but not the sets that are written inside a rule."""
    names = (name_in(each, _SET_NAME) for each in _ask(request(_GET_SET, DUMP, domain, table)))
    return [name for name in names if not name.startswith("__")]


def delete_table(domain: int, table: str) -> bool:
    """Return whether it was there."""
    if not (chain_names(domain, table) or set_names(domain, table)):
        return False
    _ask(request(BATCH_BEGIN) + request(_DELETE_TABLE, ACK, domain, table) + request(BATCH_END))
    return True


def add_verdict_maps(domain: int, table: str, maps: Mapping[str, Sequence[str]]) -> None:
    """Make empty maps, given the types of their keys, without the notes that libnftables attaches to a set.

    Any nft on the host parses those notes, whatever it was asked to do. 0.9.8 crashes on those of a verdict
    map declared by `typeof`, and 1.0.6 on those that 1.1.3 writes for `type`. A later declaration adds none.
    """
    batch = [request(BATCH_BEGIN), request(_NEW_TABLE, CREATE, domain, table)]
    for count, (name, types) in enumerate(maps.items(), 1):
        key_type = key_length = 0
        for number, length in map(_TYPES.__getitem__, types):
            key_type, key_length = key_type << _TYPE_BITS | number, key_length + length
        numbers = {
            _SET_FLAGS: _IS_MAP,
            _KEY_TYPE: key_type,
            _KEY_LENGTH: key_length,
            _DATA_TYPE: _VERDICT,
            _SET_ID: count,
        }
        attributes = {_SET_NAME: netlink.text(name)} | {key: n.to_bytes(4) for key, n in numbers.items()}
        flags = CREATE | (ACK if count == len(maps) else 0)  # Any error comes before the one answer.
        batch.append(request(_NEW_SET, flags, domain, table, netlink.pack(attributes)))
    _ask(b"".join([*batch, request(BATCH_END)]))


def request(kind: int, flags: int = 0, domain: int = 0, table: str = "", attributes: bytes = b"") -> bytes:
    named = netlink.pack({TABLE_NAME: netlink.text(table)}) if table else b""
    return netlink.request(kind, flags, struct.pack("!BBH", domain, 0, SUBSYSTEM) + named + attributes)


def _ask(requests: bytes) -> list[bytes]:
    try:
        with Netlink(NETLINK_NETFILTER) as kernel:
            return kernel.exchange(requests)
    except FileNotFoundError:
        return []  # There is no such table.
    except OSError as error:
        raise BackendError(f"nftables does not answer: {error.strerror}") from error
