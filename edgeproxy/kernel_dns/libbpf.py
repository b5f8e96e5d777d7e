"""Loads an eBPF object through libbpf, and reads and writes its maps."""

import ctypes
import os
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

_LIBRARY = "libbpf.so.1"
_SIGNATURES = {  # The result, and then the arguments.
    "libbpf_set_print": (c_void_p, c_void_p),
    "libbpf_num_possible_cpus": (c_int,),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_object__find_map_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_program__set_log_buf": (c_int, c_void_p, c_void_p, c_size_t),
    "bpf_program__set_log_level": (c_int, c_void_p, c_int),
    "bpf_program__fd": (c_int, c_void_p),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_map__key_size": (c_int, c_void_p),
    "bpf_map__value_size": (c_int, c_void_p),
    "bpf_map_lookup_elem": (c_int, c_int, c_char_p, c_void_p),
    "bpf_map_update_elem": (c_int, c_int, c_char_p, c_char_p, ctypes.c_uint64),
    "bpf_map_delete_elem": (c_int, c_int, c_char_p),
}
_LOG_BYTES, _LOG_STATS = 1 << 16, 4  # At that level the verifier does not list each instruction.


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(_LIBRARY, use_errno=True)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    library.libbpf_set_print(None)
    return library


class Map:
    """Keys and values are padded with zeros to the map's sizes."""

    def __init__(self, handle: int) -> None:
        self._bpf = bpf = _library()
        self._descriptor: int = bpf.bpf_map__fd(handle)
        self._key_size: int = bpf.bpf_map__key_size(handle)
        self._value_size: int = bpf.bpf_map__value_size(handle)

    def put(self, key: bytes, value: bytes) -> None:
        """Raises OSError if the map is full, or the kernel has no memory."""
        key, value = key.ljust(self._key_size, b"\0"), value.ljust(self._value_size, b"\0")
        if code := -self._bpf.bpf_map_update_elem(self._descriptor, key, value, 0):
            raise OSError(code, os.strerror(code))

    def discard(self, key: bytes) -> None:
        self._bpf.bpf_map_delete_elem(self._descriptor, key.ljust(self._key_size, b"\0"))

    def sum_over_cpus(self, key: bytes) -> int:
        """Of the 64-bit counter that a per-CPU value begins with."""
        words = (self._value_size + 7) // 8
        values = (ctypes.c_uint64 * (words * self._bpf.libbpf_num_possible_cpus()))()
        self._bpf.bpf_map_lookup_elem(self._descriptor, key, values)
        return sum(values[::words])


class Program:
    """An object with one program. Making it blocks, and raises OSError. A tc filter keeps it past `close`."""

    def __init__(self, path: Path) -> None:
        self._bpf = bpf = _library()
        self._handle = bpf.bpf_object__open_file(bytes(path), None)
        if not self._handle:
            raise OSError(ctypes.get_errno(), f"{path.name}: {os.strerror(ctypes.get_errno())}")
        program = bpf.bpf_object__next_program(self._handle, None)
        log = ctypes.create_string_buffer(_LOG_BYTES)
        bpf.bpf_program__set_log_buf(program, log, _LOG_BYTES)
        bpf.bpf_program__set_log_level(program, _LOG_STATS)
        if code := -bpf.bpf_object__load(self._handle):
            self.close()
            # The verifier ends with its objection, and three lines of statistics.
            objection = log.value.decode(errors="replace").splitlines()[-4:-3]
            raise OSError(code, ": ".join((os.strerror(code), *objection)))
        self.descriptor: int = bpf.bpf_program__fd(program)

    def map(self, name: str) -> Map:
        return Map(self._bpf.bpf_object__find_map_by_name(self._handle, name.encode()))

    def close(self) -> None:
        self._bpf.bpf_object__close(self._handle)
        self._handle = None
