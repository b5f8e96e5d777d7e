"""Socket options that Python has no names for."""

import ctypes
import socket
import struct
from collections.abc import Sequence

# asm-generic/socket.h
_SO_ATTACH_FILTER = 26
_FORCED = {socket.SO_SNDBUF: 32, socket.SO_RCVBUF: 33}


def attach_filter(sock: socket.socket, program: Sequence[tuple[int, int, int, int]]) -> None:
    """Classic BPF. An instruction is its code, its jumps if true and if false, and its operand."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    description = struct.pack("HP", len(program), ctypes.addressof(code))
    sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, description)


def set_buffer_size(sock: socket.socket, option: int, size: int) -> None:
    """SO_SNDBUF or SO_RCVBUF. Without NET_ADMIN, or in a user namespace, the host's limit caps it."""
    try:
        sock.setsockopt(socket.SOL_SOCKET, _FORCED[option], size)
    except PermissionError:
        sock.setsockopt(socket.SOL_SOCKET, option, size)
