"""The system's libnftables, through ctypes."""

import ctypes
import os
import re
from functools import cache

from edgeproxy.dataplane.backend import BackendError
from edgeproxy.runtime.tasks import check_cancelled

ANCHOR_SET = "anchor"

_LOCATED_ERROR = re.compile(r"^\S+:(\d+):(\d+)-(\d+): Error: (.*)", re.MULTILINE)
_MAX_QUOTE = 200  # Characters. One statement may list a thousand elements.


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
        ("nft_run_cmd_from_buffer", ctypes.c_int, [context, ctypes.c_char_p]),
        ("nft_run_cmd_from_filename", ctypes.c_int, [context, ctypes.c_char_p]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class Nft:
    """One context, kept open: opening one costs more than a small transaction does."""

    def __init__(self) -> None:
        self._library = _load()
        self._context = self._new_context()

    def change(self, table: str, script: str, *, dry: bool = False) -> None:
        """One transaction on one table. A dry one is checked by the kernel, and then undone.

        The script must declare every set that it names, also those that exist. That is because the listing
        at its end keeps libnftables from reading any set but `anchor`. It would else read those of every
        table, which is slow beside kube-proxy, and before 1.1.2 it crashes on one that a newer nft wrote.
        """
        anchor = f"set {table} {ANCHOR_SET}"
        self._run(f"add table {table}\nadd {anchor} {{ typeof meta mark; }}\n{script}\nlist {anchor}", dry)

    def close(self) -> None:
        self._library.nft_ctx_free(self._context)

    def _run(self, script: str, dry: bool) -> None:
        check_cancelled()  # Between two transactions, the kernel's rules are whole.
        library, context = self._library, self._context
        library.nft_ctx_set_dry_run(context, dry)
        failed = library.nft_run_cmd_from_buffer(context, script.encode())
        library.nft_ctx_get_output_buffer(context)  # Reading empties it.
        errors: bytes = library.nft_ctx_get_error_buffer(context)
        if failed:
            first = errors.decode(errors="replace").partition("\n")[0].removeprefix("Error: ")
            raise BackendError(self._locate(script) or first[:_MAX_QUOTE] or "the transaction failed")
        # libnftables keeps what it has read of the table, 0.5 MiB, though our change has outdated it. It lets
        # go only after an error, so it gets a syntax error, which never reaches the kernel.
        library.nft_run_cmd_from_buffer(context, b"?")
        library.nft_ctx_get_error_buffer(context)

    def _locate(self, script: str) -> str:
        """The first error of a dry run, with its statement. It is "" if only a real run fails.

        For a script in a buffer, libnftables always quotes the first line. For a file it gives the right one.
        """
        library, context = self._library, self._new_context()
        try:
            with os.fdopen(os.memfd_create("script"), "w") as file:
                print(script, file=file, flush=True)
                library.nft_ctx_set_dry_run(context, True)
                library.nft_run_cmd_from_filename(context, f"/proc/self/fd/{file.fileno()}".encode())
            found = _LOCATED_ERROR.search(library.nft_ctx_get_error_buffer(context).decode(errors="replace"))
        except OSError:
            return ""
        finally:
            library.nft_ctx_free(context)
        if not found:
            return ""
        number, first, last = map(int, found.groups()[:3])
        line = "".join(script.split("\n")[number - 1 : number])
        statement = line.strip()
        if len(statement) > _MAX_QUOTE:
            statement = f"{statement[: _MAX_QUOTE // 2]} ... {line[first - 1 : last][: _MAX_QUOTE // 2]}"
        return f"{found[4][:_MAX_QUOTE]}, in: {statement}"

    def _new_context(self) -> int:
        context: int = self._library.nft_ctx_new(0)
        self._library.nft_ctx_buffer_output(context)
        self._library.nft_ctx_buffer_error(context)
        return context
