"""This node's pods' real addresses, from the result files that libcni keeps for each sandbox.

A reboot often renumbers pods. With the uplink down, no controller writes that into the slices.

The files outlive a reboot, and a small machine's clock cannot date them. So a sandbox runs for as long as the
node has the links that its file names. Only for a plugin that makes none does the file itself decide.
"""

import asyncio
import socket
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from edgeproxy.cluster.records import Key
from edgeproxy.scope.findings import Publisher
from edgeproxy.sources import limits
from edgeproxy.sources.addresses import canonical_address
from edgeproxy.sources.decode import UNREADABLE
from edgeproxy.sources.file_watch import FileWatch, Stamp, stamp_of
from edgeproxy.sources.timings import DEFAULTS


class _Ip(Struct):
    address: str = ""


class _Interface(Struct):
    name: str = ""
    sandbox: str = ""  # Empty for a link of the node.


class _Result(Struct):
    ips: list[_Ip] = []
    interfaces: list[_Interface] | None = None


class _File(Struct, rename="camel"):
    if_name: str = ""
    network_name: str = ""
    cni_args: list[tuple[str, str]] = []
    result: _Result | None = None


class _Sandbox(Struct, frozen=True):
    """Of two with one pod or address, that of greater `rank` runs. The other's file is left over."""

    pod: Key
    addresses: tuple[str, ...]
    rank: tuple[int, bool, float]  # The scan that found it, whether it is of this boot, and its file's time.
    links: frozenset[str]


class CniResults:
    def __init__(self, folder: Path, publisher: Publisher, poll_seconds: float = DEFAULTS.file_poll) -> None:
        self._folder, self._publisher, self._poll_seconds = folder, publisher, poll_seconds
        self._files: dict[Path, tuple[Stamp, _Sandbox | None]] = {}
        self._scans = 0
        self._running: list[_Sandbox] = []
        self._has_orphans = False  # Sandboxes that run on although their files were deleted.

    def load(self) -> None:
        self._publisher.set_pod_addresses(self._scan())

    async def run(self) -> None:
        with FileWatch() as watch:
            while True:
                watch.add([self._folder])
                self._publisher.set_pod_addresses(await asyncio.to_thread(self._scan))
                await watch.wait(self._poll_seconds)

    def _scan(self) -> dict[Key, tuple[str, ...]]:
        self._scans += 1
        known, self._files = self._files, {}
        paths: list[Path] = []
        with suppress(OSError):  # It is not mounted, or no pod has started yet.
            paths = sorted(self._folder.iterdir())[: limits.CNI_RESULT_FILES]
        for path in paths:
            with suppress(OSError):
                stamp = stamp_of(path)
                unchanged = path in known and known[path][0] == stamp
                self._files[path] = known[path] if unchanged else (stamp, self._read(path))
        if self._files != known or self._has_orphans:
            self._choose({each for _, each in self._files.values() if each})
        return {each.pod: each.addresses for each in self._running}

    def _choose(self, on_file: set[_Sandbox]) -> None:
        candidates = on_file | {each for each in self._running if each.links}
        sandboxes = sorted(
            (each for each in candidates if all(map(_has_link, each.links))), key=lambda each: each.rank
        )
        holders = {address: each for each in sandboxes for address in each.addresses}
        latest = {each.pod: each for each in sandboxes}
        self._running = [each for each in latest.values() if holders[each.addresses[0]] is each]
        self._has_orphans = not on_file.issuperset(self._running)

    def _read(self, path: Path) -> _Sandbox | None:
        status = path.stat()
        if not path.is_file() or status.st_size > limits.CNI_RESULT_BYTES:
            return None
        try:
            file = msgspec.json.decode(path.read_bytes(), type=_File)
        except UNREADABLE:
            return None  # Half written, or not libcni's.
        arguments = dict(file.cni_args)
        pod = arguments.get("K8S_POD_NAMESPACE", ""), arguments.get("K8S_POD_NAME", "")
        result = file.result or _Result()
        written = (each.address.partition("/")[0] for each in result.ips)
        addresses = tuple(filter(None, map(canonical_address, written)))
        # Only eth0 gives a pod its address. Some runtimes use that name for the loopback plugin as well.
        if file.if_name != "eth0" or file.network_name == "cni-loopback" or not (all(pod) and addresses):
            return None
        # Without a clock battery, files from before the boot seem the newest. They lie in the future, though.
        this_boot = -1 <= time.time() - status.st_mtime <= time.clock_gettime(time.CLOCK_BOOTTIME)
        # Some plugins name the pod's own link without its sandbox.
        links = frozenset(each.name for each in result.interfaces or () if not each.sandbox) - {"", "eth0"}
        return _Sandbox(pod, addresses, (self._scans, this_boot, status.st_mtime), links)


def _has_link(name: str) -> bool:
    try:
        return bool(socket.if_nametoindex(name))
    except (OSError, ValueError):
        return False
