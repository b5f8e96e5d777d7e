"""The memory that recvmmsg(2) and sendmmsg(2) work on. Python has neither, so they are called by ctypes.

Each datagram of a batch has a slot. Its reply is written over it there, so the ID and the client's address
stay in place for sending.
"""

import ctypes
import mmap
import socket
import struct

from edgeproxy.dns.message import ID_SIZE, MAX_UDP_SIZE

SLOTS = 64  # Also the most queries that one turn of the event loop answers for a socket.
_SLOT_SIZE = MAX_UDP_SIZE + 48  # Rounded up to a multiple of the processor's 64-byte cache line.
_ADDRESS_SIZE = 28  # sizeof(struct sockaddr_in6)

# PyDLL keeps the GIL: these calls never block, and getting it back from a busy thread takes 5 ms.
# Without argtypes ctypes converts nothing, which halves the cost of a call.
_libc = ctypes.PyDLL(None)
recvmmsg, sendmmsg = _libc.recvmmsg, _libc.sendmmsg


class _Iovec(ctypes.Structure):
    _fields_ = (("base", ctypes.c_void_p), ("size", ctypes.c_size_t))


class _Msghdr(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_size", ctypes.c_uint32),
        ("iov", ctypes.c_void_p),
        ("iov_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_size", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


class _Mmsghdr(ctypes.Structure):
    _fields_ = (("header", _Msghdr), ("size", ctypes.c_uint))


class Batch:
    def __init__(self, family: int) -> None:
        self._family = family
        # Slicing an mmap gives hashable bytes in one step, where a bytearray needs two.
        self.data = mmap.mmap(-1, SLOTS * _SLOT_SIZE, flags=mmap.MAP_PRIVATE)
        self.addresses = mmap.mmap(-1, SLOTS * _ADDRESS_SIZE, flags=mmap.MAP_PRIVATE)
        start, size = (4, 4) if family == socket.AF_INET else (8, 16)
        # Where in `addresses` each slot has its client's IP address.
        self.hosts = [slice(at, at + size) for at in range(start, SLOTS * _ADDRESS_SIZE, _ADDRESS_SIZE)]
        self._headers = (_Mmsghdr * SLOTS)(), (_Mmsghdr * SLOTS)()  # Incoming, outgoing.
        self._vectors = (_Iovec * SLOTS)(), (_Iovec * SLOTS)()
        data, addresses = (
            ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in (self.data, self.addresses)
        )
        for headers, vectors in zip(self._headers, self._vectors, strict=True):
            for slot in range(SLOTS):
                vectors[slot] = _Iovec(data + slot * _SLOT_SIZE, _SLOT_SIZE)
                address = addresses + slot * _ADDRESS_SIZE
                headers[slot].header = _Msghdr(address, _ADDRESS_SIZE, ctypes.addressof(vectors[slot]), 1)
        self.incoming = ctypes.byref(self._headers[0])
        self.outgoing = [ctypes.byref(self._headers[1], n * ctypes.sizeof(_Mmsghdr)) for n in range(SLOTS)]
        # One field of every slot, as a plain array: indexing that is several times quicker than ctypes.
        words = memoryview(self._headers[0]).cast("B").cast("I")
        self.query_sizes = words[_Mmsghdr.size.offset // 4 :: ctypes.sizeof(_Mmsghdr) // 4]
        self.reply_sizes = memoryview(self._vectors[1]).cast("B").cast("L")[1::2]  # size_t is a long.
        # `first[n]` lists the first n slots: each one's number, and the offsets of its ID and its body.
        slots = [(slot, slot * _SLOT_SIZE, slot * _SLOT_SIZE + ID_SIZE) for slot in range(SLOTS)]
        self.first = [slots[:count] for count in range(SLOTS + 1)]

    def sender(self, slot: int) -> tuple[str | int, ...]:
        raw = self.addresses[slot * _ADDRESS_SIZE : (slot + 1) * _ADDRESS_SIZE]
        port = int.from_bytes(raw[2:4])
        if self._family == socket.AF_INET:
            return socket.inet_ntop(socket.AF_INET, raw[4:8]), port
        return socket.inet_ntop(socket.AF_INET6, raw[8:24]), port, 0, struct.unpack("I", raw[24:])[0]
