"""The addresses of the rendezvous.

A host name is looked up whenever its rendezvous does not answer. The last addresses are kept in the state
folder, since a site may boot with no uplink, or with a name server that is itself beyond the tunnel.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import msgspec

from edgeproxy.runtime.config import Rendezvous
from edgeproxy.runtime.tasks import Wakeup, in_thread
from edgeproxy.site.wireguard.paths.actions import is_outside

FILE_NAME = "wireguard-hosts.json"
MAX_ADDRESSES = 4

_MAX_BYTES = 1 << 16
_PAUSE_SECONDS = 4  # Between lookups of one name.


class HostNames:
    def __init__(
        self, rendezvous: Sequence[Rendezvous], state_dir: Path, changed: Callable[[], None]
    ) -> None:
        self._rendezvous, self._path, self._changed = rendezvous, state_dir / FILE_NAME, changed
        self.named = {index: Wakeup() for index, each in enumerate(rendezvous) if not _is_address(each.host)}
        self._found: dict[str, tuple[str, ...]] = {}

    def addresses(self, index: int) -> tuple[str, ...]:
        host = self._rendezvous[index].host
        return self._found.get(host, ()) if index in self.named else (host,)

    def look_up(self, index: int) -> None:
        if index in self.named:
            self.named[index]()

    async def load(self) -> None:
        if self.named:
            saved = await in_thread(_load, self._path)
            self._found = {each.host: saved.get(each.host, ()) for each in self._rendezvous}

    async def keep(self, index: int) -> None:
        """Endless. A lookup that fails changes nothing."""
        host = self._rendezvous[index].host
        while True:
            found: tuple[str, ...] = ()
            with suppress(OSError):
                answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_DGRAM)
                found = usable([str(answer[4][0]) for answer in answers])
            if found and found != self._found.get(host):
                self._found[host] = found
                self._changed()
                with suppress(OSError):  # The cache reports a bad disk.
                    await in_thread(_save, self._path, dict(self._found))
            await asyncio.sleep(_PAUSE_SECONDS if self._found.get(host) else _PAUSE_SECONDS / 4)
            await self.named[index].wait()


def usable(addresses: Sequence[str]) -> tuple[str, ...]:
    """In a fixed order, so that rotating answers are no change. The families take turns, IPv4 first."""
    sound = sorted({each for each in addresses if _is_address(each) and is_outside((each, 1))})
    families = [[each for each in sound if (":" in each) == is_ipv6] for is_ipv6 in (False, True)]
    return tuple(sorted(sound, key=lambda each: (families[":" in each].index(each), ":" in each)))[
        :MAX_ADDRESSES
    ]


def _is_address(host: str) -> bool:
    try:
        return str(ip_address(host)) == host and "%" not in host
    except ValueError:
        return False


def _load(path: Path) -> dict[str, tuple[str, ...]]:
    try:
        with path.open("rb") as file:
            saved = msgspec.json.decode(file.read(_MAX_BYTES), type=dict[str, list[str]])
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return {}
    return {host: usable(addresses) for host, addresses in saved.items()}


def _save(path: Path, found: dict[str, tuple[str, ...]]) -> None:
    draft = path.with_name(f"{path.name}.new")
    with draft.open("wb") as file:
        file.write(msgspec.json.encode(found))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
