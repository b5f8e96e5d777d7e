"""Where the API server is, and the credentials for it. Files are read again when they rotate."""

import os
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from edgeproxy.runtime.config import SourceConfig
from edgeproxy.runtime.errors import FatalError
from edgeproxy.sources.file_watch import Stamp, stamp_of

META_SERVER = "http://127.0.0.1:10550"
YURT_HUB = "http://127.0.0.1:10261"


class Credentials(Struct, frozen=True):
    servers: tuple[str, ...]
    tls: ssl.SSLContext | None = None
    authorization: str = ""  # The header's value.
    server_name: str = ""  # For TLS, if it is not the URL's.


class Access(Protocol):
    description: str
    ca_file: Path | None

    async def credentials(self) -> Credentials:
        """Raises FatalError or SourceError only while it has never had any."""

    def rejected(self) -> None:
        """The server has answered 401."""


def access_for(config: SourceConfig) -> Access:
    """For any source but a kubeconfig."""
    servers, note = config.api_servers, ""
    if not servers:
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
        if not host:  # KubeEdge sets the variables, but to nothing.
            return FileAccess((META_SERVER,), None, None, " (KubeEdge's MetaServer, as no source is given)")
        servers = (f"https://{f'[{host}]' if ':' in host else host}:{port or 443}",)
        note = " (in-cluster; if only edgeproxy would serve that address, give --api-server)"
    token_file, ca_file = config.token_file, config.ca_file
    # The pod's token never leaves the node in clear text. Without it, YurtHub would sign as the node.
    if all(server.startswith("https:") or server == YURT_HUB for server in servers):
        token_file = token_file or _if_present(config.service_account / "token")
        ca_file = ca_file or _if_present(config.service_account / "ca.crt")
    return FileAccess(servers, token_file, ca_file, note)


def tls_context(cafile: Path | None = None, cadata: str | None = None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=cafile, cadata=cadata)
    # Python 3.13 turns this on. Go does not check so, and the CAs of many clusters would fail.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _if_present(path: Path) -> Path | None:
    return path if os.access(path, os.R_OK) else None


class FileAccess:
    def __init__(
        self, servers: tuple[str, ...], token_file: Path | None, ca_file: Path | None, note: str
    ) -> None:
        self.description = ", ".join(servers) + note
        self.ca_file = ca_file
        self._servers, self._token_file = servers, token_file
        self._authorization = ""
        self._tls: ssl.SSLContext | None = None
        self._ca_stamp: Stamp | None = None

    async def credentials(self) -> Credentials:
        if self._token_file:
            with suppress(OSError, UnicodeError):  # In mid-rotation, the old token is the best there is.
                if token := self._token_file.read_text("utf-8-sig").strip():
                    self._authorization = f"Bearer {token}"
        if any(server.startswith("https:") for server in self._servers):
            self._refresh_tls()
        return Credentials(self._servers, self._tls, self._authorization)

    def rejected(self) -> None:
        """Nothing to do: the token is read for every request."""

    def _refresh_tls(self) -> None:
        try:
            stamp = stamp_of(self.ca_file) if self.ca_file else None
            if self._tls is None or stamp != self._ca_stamp:
                self._tls, self._ca_stamp = tls_context(cafile=self.ca_file), stamp
        except OSError:
            if self._tls is None:
                raise FatalError(f"{self.ca_file} holds no readable CA certificate in PEM form") from None
