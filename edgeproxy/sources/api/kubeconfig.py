"""Credentials from a kubeconfig.

kubernetes_asyncio reads it in a short-lived child process, because importing it costs 40 MiB for good.
"""

import asyncio
import os
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from edgeproxy.runtime.errors import FatalError
from edgeproxy.sources.api.access import Credentials, tls_context
from edgeproxy.sources.api.errors import SourceError
from edgeproxy.sources.file_watch import Stamp, stamp_of

PLUGIN_FAILED = 3  # The child's exit status.

_PLUGIN_SECONDS = 60


class Resolved(msgspec.Struct):
    """What the child prints."""

    server: str
    authorization: str
    ca: str  # PEM.
    client_identity: str  # PEM: the certificate, then its key.
    verify: bool
    server_name: str
    files: list[str]  # Those that it was made from.


class KubeconfigAccess:
    ca_file: Path | None = None

    def __init__(self, path: Path, reload_seconds: float) -> None:
        self.description = f"kubeconfig {path}"
        self._path, self._reload_seconds = path, reload_seconds
        self._lock = asyncio.Lock()
        self._credentials: Credentials | None = None
        self._stamps: dict[Path, Stamp | None] = {}
        self._rejected = False
        self._read_at = 0.0

    async def credentials(self) -> Credentials:
        async with self._lock:
            if self._credentials is None:
                self._credentials = await self._read()
            elif time.monotonic() > self._read_at + self._reload_seconds and self._is_stale():
                # In mid-rotation, the old credentials are the best there is.
                with suppress(FatalError, SourceError):
                    self._credentials = await self._read()
            return self._credentials

    def rejected(self) -> None:
        self._rejected = True

    def _is_stale(self) -> bool:
        return self._rejected or any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    async def _read(self) -> Credentials:
        try:
            resolved = await self._resolve()
            tls = _tls_for(resolved) if resolved.server.startswith("https:") else None
        except ssl.SSLError as error:
            raise FatalError(f"{self.description}: a certificate or key cannot be used: {error}") from None
        finally:
            self._read_at = time.monotonic()
        self._rejected, self._stamps = False, {Path(name): _stamp(Path(name)) for name in resolved.files}
        return Credentials((resolved.server,), tls, resolved.authorization, resolved.server_name)

    async def _resolve(self) -> Resolved:
        pipe = asyncio.subprocess.PIPE
        command = (sys.executable, "-P", "-m", "edgeproxy.sources.api.kubeconfig_child", self._path)
        child = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
        try:
            async with asyncio.timeout(_PLUGIN_SECONDS):
                output, errors = await child.communicate()
        except TimeoutError:
            raise SourceError(f"its credential plugin gives no answer in {_PLUGIN_SECONDS} s") from None
        finally:
            if child.returncode is None:
                child.kill()
        if not child.returncode:
            return msgspec.json.decode(output, type=Resolved)
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        if child.returncode == PLUGIN_FAILED:  # It may need the uplink, and work later.
            raise SourceError(f"its credential plugin fails: {cause}")
        raise FatalError(f"{self.description} cannot be used: {cause}")


def _stamp(path: Path) -> Stamp | None:
    try:
        return stamp_of(path)
    except OSError:
        return None


def _tls_for(resolved: Resolved) -> ssl.SSLContext:
    context = tls_context(cadata=resolved.ca or None)
    if not resolved.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if resolved.client_identity:
        # `ssl` wants a path, and the key must not reach a disk.
        with os.fdopen(os.memfd_create("identity"), "w") as memory:
            memory.write(resolved.client_identity)
            memory.flush()
            context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}", password="")
    return context
