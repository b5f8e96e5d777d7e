"""Ethernet frames with UDP in them, made and checked by hand, and a way to try a program on one."""

import ctypes
import struct
from ipaddress import ip_address

GATEWAY, POD = bytes.fromhex("020000000001"), bytes.fromhex("020000000002")
PASSED, REDIRECTED = -1, 7  # TC_ACT_UNSPEC and TC_ACT_REDIRECT.


def checksum(data):
    total = sum(word for (word,) in struct.iter_unpack("!H", data + bytes(len(data) % 2)))
    return 0xFFFF - (total % 0xFFFF or 0xFFFF)


def frame(source, destination, payload, ports=(40000, 53), macs=GATEWAY + POD):
    addresses, size = ip_address(source).packed + ip_address(destination).packed, 8 + len(payload)
    header = struct.pack("!3H", *ports, size)
    check = checksum(addresses + struct.pack("!HH", 17, size) + header + bytes(2) + payload) or 0xFFFF
    datagram = header + check.to_bytes(2) + payload
    if ":" in source:
        return macs + b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, size, 17, 64) + addresses + datagram
    ip = struct.pack("!BBHHHBB", 0x45, 0, 20 + size, 0, 0x4000, 64, 17)
    return macs + b"\x08\x00" + ip + checksum(ip + addresses).to_bytes(2) + addresses + datagram


def payload_of(packet):
    return packet[14 + (40 if packet[12] == 0x86 else 20) + 8 :]


class _TestRun(ctypes.Structure):
    """libbpf's bpf_test_run_opts, as far as `retval`."""

    _fields_ = (
        ("sz", ctypes.c_size_t),
        *(("data_in", ctypes.c_char_p), ("data_out", ctypes.c_void_p)),
        *(("data_size_in", ctypes.c_uint32), ("data_size_out", ctypes.c_uint32)),
        *(("ctx_in", ctypes.c_void_p), ("ctx_out", ctypes.c_void_p), ("ctx_sizes", ctypes.c_uint32 * 2)),
        *(("retval", ctypes.c_int32), ("repeat", ctypes.c_int)),
    )


_libbpf = ctypes.CDLL("libbpf.so.1")


def run(program, packet):
    """The verdict and the frame afterwards. It seems to arrive on this namespace's loopback link."""
    out = ctypes.create_string_buffer(2048)
    trial = _TestRun(ctypes.sizeof(_TestRun), packet, ctypes.addressof(out), len(packet), len(out))
    assert _libbpf.bpf_prog_test_run_opts(program.descriptor, ctypes.byref(trial)) == 0
    return trial.retval, out.raw[: trial.data_size_out]
