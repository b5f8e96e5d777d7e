"""Writes and reads the elements of sets and maps, over netlink.

libnftables does the rest, but is too costly here. It takes 10 µs and 2.7 KB to parse each element that it
writes, and it lists a map only as a whole: 250 MiB for 100,000 elements.
"""

import os
import socket
import struct
from collections.abc import Iterator

from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.nftables import requests
from edgeproxy.dataplane.nftables.elements import ElementKey, Transaction, Value
from edgeproxy.host import netlink
from edgeproxy.host.socket_options import set_buffer_size

# linux/netfilter/nf_tables.h
_ADD, _GET, _DELETE = (requests.SUBSYSTEM << 8 | each for each in (12, 13, 14))
_SET_NAME, _ELEMENTS, _ELEMENT = 2, 3, 1
_KEY, _DATA, _KEY_END = 1, 2, 10
_VALUE, _VERDICT = 1, 2
_CODE, _CHAIN = 1, 2
_CODES = {"drop": 0, "accept": 1, "goto": -4}
_NESTED = 0x8000
_ERROR, _DONE = 2, 3

_PER_MESSAGE = 256  # Elements. A message's list of them must stay under 64 KiB.
_SEND_BYTES = 8 << 20  # A transaction is one datagram. Only a long list of source ranges makes a large one.
_ATTRIBUTE = struct.Struct("HH")


class ElementWriter:
    """It keeps one socket, so that its changes can be told from other programs' by `port`."""

    def __init__(self) -> None:
        try:
            self._socket = netlink.open_socket(requests.NETLINK_NETFILTER)
            self._socket.bind((0, 0))
        except OSError as error:
            raise BackendError(f"nftables does not answer: {error.strerror}") from error
        self._socket.setblocking(False)
        set_buffer_size(self._socket, socket.SO_SNDBUF, _SEND_BYTES)
        self.port: int = self._socket.getsockname()[0]

    def change(self, domain: int, table: str, transaction: Transaction, *, dry: bool = False) -> None:
        """A dry transaction lacks its end, so the kernel checks it and then undoes it."""
        batch = [requests.request(requests.BATCH_BEGIN)]
        for kind, elements in ((_DELETE, transaction.deleted), (_ADD, transaction.added)):
            for name, members in elements.items():
                packed = [_pack(key, value) for key, value in members.items()]
                for start in range(0, len(packed), _PER_MESSAGE):
                    listed = _nest(_ELEMENTS, b"".join(packed[start : start + _PER_MESSAGE]))
                    flags = netlink.CREATE if kind == _ADD else 0
                    batch.append(requests.request(kind, flags, domain, table, _named(name) + listed))
        try:
            self._socket.send(b"".join(batch) + (b"" if dry else requests.request(requests.BATCH_END)))
        except OSError as error:
            raise BackendError(f"nftables does not answer: {error.strerror}") from error
        if refusals := list(self._refusals()):
            raise BackendError(refusals[0])

    def _refusals(self) -> Iterator[str]:
        """The kernel has dealt with a batch when `send` returns, and replies only to what it refused."""
        while True:
            try:
                for reply in netlink.receive(self._socket):
                    # The body is an error number, and then the request with its header.
                    code, kind = struct.unpack_from("i4xH", reply.body)
                    verb, name = "delete" if kind == _DELETE else "add", requests.name_in(reply.body[20:], 2)
                    yield os.strerror(-code) + (f", in: {verb} element {name}" if name else "")
            except BlockingIOError:
                return
            except OSError as error:  # There were more refusals than the socket holds.
                yield os.strerror(error.errno or 0)


def read(domain: int, table: str, name: str) -> Iterator[tuple[bytes, bytes]]:
    """Each key with its data, as a stream. Verdicts come as no data, and a missing set as an empty one.

    The kernel flags the dump as interrupted after a change to any table, so that flag is ignored.
    """
    try:
        with netlink.open_socket(requests.NETLINK_NETFILTER) as kernel:
            kernel.send(requests.request(_GET, netlink.DUMP, domain, table, _named(name)))
            while True:
                for reply in netlink.receive(kernel):
                    if reply.kind in (_ERROR, _DONE):
                        return
                    yield from _unpack(netlink.unpack(reply.body[4:]).get(_ELEMENTS, b""))
    except OSError as error:
        raise BackendError(f"cannot read the map {name}: {error.strerror}") from error


def _unpack(listed: bytes) -> Iterator[tuple[bytes, bytes]]:
    """An element is its key and then its data, each inside two attributes."""
    at = 0
    while at < len(listed):
        size, key_size = struct.unpack_from("H6xH", listed, at)
        data_at, data = at + 8 + key_size, b""
        if data_at + 8 <= at + size:
            kind, data_size, form = struct.unpack_from("2xHHH", listed, data_at)
            if (kind & ~_NESTED, form) == (_DATA, _VALUE):
                data = listed[data_at + 8 : data_at + 4 + data_size]
        yield listed[at + 12 : data_at], data
        at += size


def _pack(key: ElementKey, value: Value) -> bytes:
    """Keys and data come in whole 32-bit words, and so need no padding."""
    body = _plain(_KEY, key[0]) + _plain(_KEY_END, key[1]) if isinstance(key, tuple) else _plain(_KEY, key)
    if isinstance(value, str):
        verb, _, chain = value.partition(" ")
        verdict = {_CODE: _CODES[verb].to_bytes(4, signed=True)}
        verdict |= {_CHAIN: netlink.text(chain)} if chain else {}
        body += _nest(_DATA, _nest(_VERDICT, netlink.pack(verdict)))
    elif value:
        body += _plain(_DATA, value)
    return _ATTRIBUTE.pack(4 + len(body), _ELEMENT | _NESTED) + body


def _plain(kind: int, value: bytes) -> bytes:
    return struct.pack("4H", 8 + len(value), kind | _NESTED, 4 + len(value), _VALUE) + value


def _nest(kind: int, body: bytes) -> bytes:
    return _ATTRIBUTE.pack(4 + len(body), kind | _NESTED) + body


def _named(name: str) -> bytes:
    return netlink.pack({_SET_NAME: netlink.text(name)})
