"""The system's libnftables, through ctypes."""

import ctypes
from functools import cache

from edgeproxy.dataplane.backend import BackendError

_OUTPUT_TERSE = 1 << 11  # nftables/libnftables.h


@cache
def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError:
        raise BackendError("libnftables.so.1 is missing: install the package nftables") from None
    context = ctypes.c_void_p
    for name, result, arguments in (
        ("nft_ctx_new", context, [ctypes.c_uint32]),
        ("nft_ctx_free", None, [context]),
        ("nft_ctx_buffer_output", ctypes.c_int, [context]),
        ("nft_ctx_buffer_error", ctypes.c_int, [context]),
        ("nft_ctx_get_output_buffer", ctypes.c_char_p, [context]),
        ("nft_ctx_get_error_buffer", ctypes.c_char_p, [context]),
        ("nft_ctx_set_dry_run", None, [context, ctypes.c_bool]),
        ("nft_ctx_output_set_flags", None, [context, ctypes.c_uint]),
        ("nft_run_cmd_from_buffer", ctypes.c_int, [context, ctypes.c_char_p]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class Nft:
    """One context, kept open: opening one costs more than a small transaction does."""

    def __init__(self) -> None:
        self._library = _load()
        self._context = self._library.nft_ctx_new(0)
        self._library.nft_ctx_buffer_output(self._context)
        self._library.nft_ctx_buffer_error(self._context)

    def run(self, script: str, *, dry: bool = False, terse: bool = False) -> str:
        """One transaction. A dry one is checked by the kernel, and then undone."""
        library, context = self._library, self._context
        library.nft_ctx_set_dry_run(context, dry)
        library.nft_ctx_output_set_flags(context, _OUTPUT_TERSE if terse else 0)
        failed = library.nft_run_cmd_from_buffer(context, script.encode())
        output: bytes = library.nft_ctx_get_output_buffer(context)
        errors: bytes = library.nft_ctx_get_error_buffer(context)
        if failed:
            lines = errors.decode(errors="replace").splitlines()
            raise BackendError(
                ", in: ".join(line.strip()[:200] for line in lines[:2] if line.strip())
                or "transaction failed"
            )
        return output.decode(errors="replace")

    def close(self) -> None:
        self._library.nft_ctx_free(self._context)
