"""Follows the files of --dns-hosts and --dns-records.

Each is checked every second by stat(2), which also sees a ConfigMap's swap of a symbolic link. A file that
has changed is read once it has stood still for a moment. If it is broken or gone, its last good records stay.
They are also kept in the state folder, so they outlast a restart, and an unchanged file need not be parsed at
the next start.
"""

import asyncio
import json
import logging
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from edgeproxy.dns import hosts_file
from edgeproxy.dns import message as m
from edgeproxy.dns.site_names import SiteNames, checked
from edgeproxy.dns.state_file import StateFile
from edgeproxy.dns.timings import Timings
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread

FILE = "dns-site-names"
GROUP = "{group}"  # In a path, it stands for this node's group.
MAX_FILE_SIZE = 1 << 20

_LABEL_VALUE = re.compile(r"[A-Za-z0-9][-\w.]{0,62}", re.ASCII)  # Nothing else may become part of a path.

log = logging.getLogger(__name__)


class _Source(Struct, frozen=True):
    path: str
    read: Callable[[list[str]], Iterator[tuple[int, m.Record]]]
    optional: bool  # A group need not have a file.


class _Good(Struct, frozen=True):
    checksum: int
    records: tuple[m.Record, ...]


class NameFiles:
    def __init__(self, context: Context, timings: Timings, publish: Callable[[SiteNames], None]) -> None:
        self._config, self._view, self._problems = context.config.dns, context.view, context.problems
        self._timings, self._publish, self._standby = timings, publish, context.config.standby
        self._state = StateFile(context.config.state_dir / FILE, dict[str, _Good])
        self._good: dict[str, _Good] = {}  # By path.
        self._stamps: dict[_Source, object] = {}  # Of each file, when it was last read.
        self._unsaved = False
        self._group = ""
        self._wakeup = Wakeup()
        context.view.on_settled.append(self._view_settled)

    async def load(self) -> None:
        """Before the first query, lest a client cache an upstream's denial of one of these names."""
        if self._config.hosts or self._config.records:
            self._good = self._good or self._state.read() or {}
            await self._reload(settle=0)

    async def run(self) -> None:
        while self._config.hosts or self._config.records:
            await self._save()
            new_group = await self._wakeup.wait(self._timings.poll_files)
            await self._reload(0 if new_group else self._timings.file_settles)
        await asyncio.Future()

    def _view_settled(self) -> None:
        if self._view.here.group != self._group:
            self._wakeup()

    def _sources(self) -> list[_Source]:
        """In rising order of precedence: the group's own files come last."""
        given = [(str(path), hosts_file.read) for path in self._config.hosts]
        given += [(str(path), _read_zone_file) for path in self._config.records]
        sources = [_Source(path, reader, False) for path, reader in given if GROUP not in path]
        if _LABEL_VALUE.fullmatch(self._group):
            sources += [
                _Source(path.replace(GROUP, self._group), reader, True)
                for path, reader in given
                if GROUP in path
            ]
        return sources

    async def _reload(self, settle: float) -> None:
        self._group = self._view.here.group
        stamps = {source: _stamp(source) for source in self._sources()}
        if stamps == self._stamps:
            return
        await asyncio.sleep(settle)
        good = dict(self._good)
        for source, stamp in stamps.items():
            if stamp != self._stamps.get(source):
                outcome = await in_thread(self._read, source)
                if _stamp(source) == stamp:
                    self._take(source, outcome, good)
                else:
                    stamps[source] = None  # It is still being written.
        for source in self._stamps.keys() - stamps.keys():
            self._problems.clear("UnreadableDnsFile", source.path)
        files = {source.path: good[source.path] for source in stamps if source.path in good}
        self._publish(
            SiteNames((each.records for each in files.values()), map(m.name_of, self._config.stub_domains))
        )
        # Until the group is known, the saved copy of its file may still be wanted.
        kept = files if self._view.complete else good
        self._unsaved |= kept != self._good
        self._good, self._stamps = kept, stamps

    async def _save(self) -> None:
        if self._unsaved:
            cause = await in_thread(self._state.write, self._good)
            self._unsaved = cause is not None
            message = cause and f"{cause}, so a file that breaks will lose its names at a restart"
            self._problems.set("DnsStateUnsaved", str(self._state.path), message)

    def _take(self, source: _Source, outcome: _Good | str, good: dict[str, _Good]) -> None:
        if isinstance(outcome, str):
            left = (
                "its last good content stays in use" if source.path in good else "none of its names resolve"
            )
            self._problems.report("UnreadableDnsFile", source.path, f"{outcome}; until it is mended, {left}")
        else:
            good[source.path] = outcome
            self._problems.clear("UnreadableDnsFile", source.path)
            log.info("%s: %d DNS records", source.path, len(outcome.records))

    def _read(self, source: _Source) -> _Good | str:
        """The file's records, or why it has none. It runs in a thread."""
        path = Path(source.path)
        try:
            if self._standby and source.path in self._good and not path.exists():
                return self._good[source.path]  # A static pod cannot mount the agent's ConfigMaps.
            if source.optional and not path.exists():
                return _Good(0, ())
            status = path.stat()
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_SIZE:
                return "it must be a plain file of at most 1 MiB"
            content = path.read_bytes()
            checksum = zlib.crc32(content)
            if (known := self._good.get(source.path)) and known.checksum == checksum:
                return known
            lines = re.split(r"\r\n?|\n", content.decode(json.detect_encoding(content), "replace"))
            return _Good(checksum, checked(source.read(lines), m.name_of(self._config.cluster_domain)))
        except OSError as error:
            return error.strerror or "it cannot be read"
        except ValueError as error:
            return str(error)


def _read_zone_file(lines: list[str]) -> Iterator[tuple[int, m.Record]]:
    from edgeproxy.dns import zone_file  # Only now, so that other agents do not carry dnslib.

    return zone_file.read(lines)


def _stamp(source: _Source) -> object:
    """It differs whenever the content may."""
    try:
        status = Path(source.path).stat()
    except OSError as error:
        return error.errno
    return status.st_ino, status.st_size, status.st_ctime_ns
