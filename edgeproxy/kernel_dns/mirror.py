"""Keeps the program's maps of names and answers equal to what Python would answer.

Observers mark Services and Namespaces, and `catch_up` rewrites their names. A query for a name that is not in
the maps goes to Python, unless the entry of an ancestor says that no other names exist below it. That denial
would be false after a failed write, so the program gives no NXDOMAIN until every write has succeeded.
"""

import time
from collections.abc import Iterator
from contextlib import suppress

from edgeproxy.cluster.records import Key, Namespace, Node, Record
from edgeproxy.dns import message as m
from edgeproxy.dns.cache import Resolved
from edgeproxy.dns.message import Answer, Name, Question
from edgeproxy.dns.services import EMPTY, addresses_answer
from edgeproxy.dns.zone import Zone
from edgeproxy.kernel_dns import entries, layout
from edgeproxy.kernel_dns.entries import LEFT_TO_PYTHON, Entries, Entry
from edgeproxy.kernel_dns.libbpf import Map, Program
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.view import ViewReader

MAX_OUTSIDE = 1024  # Answers of upstreams, at 2 KiB of the kernel's memory each.

_APEX: Key = ("", "")  # Stands for the names that belong to no Service or Namespace.
_TYPES = (m.A, m.AAAA)


class Mirror:
    def __init__(self, program: Program, view: ViewReader, zone: Zone, lease: float) -> None:
        self.failure = ""  # Why some names are not in the map.
        self._view, self._zone, self._lease = view, zone, lease
        self._state, self._answers = program.map("state"), program.map("answers")
        self._names, self._long_names = program.map("names"), program.map("long_names")
        self._dirty: set[Key] = {_APEX, *view.store.namespaces, *view.services}
        self._failed: set[Key] = set()
        self._below: dict[Key, Entries] = {}  # What was written, for the Services that have pods' names.
        self._stored: set[tuple[bytes, int]] = set()  # The zone's names and types in the map of answers.
        self._outside: dict[bytes, float] = {}  # When each expires. The oldest is first.
        self._site_names: set[Name] = set()
        self._serial = -1

    def service_changed(self, old: ScopedService | None, new: ScopedService | None) -> None:
        self._dirty.update(each.service.key for each in (old, new) if each)

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        record = new or old
        if isinstance(record, Namespace):
            self._dirty.add(record.key)
        elif isinstance(record, Node) and getattr(old, "labels", None) != getattr(new, "labels", None):
            # Whether `db-east-0` is also `db-0` depends on the group of the pod's node, and on ours.
            store = self._view.store
            touched = self._below if record.name == store.node_name else store.services_on_node(record.name)
            self._dirty |= self._below.keys() & touched

    @property
    def has_work(self) -> bool:
        return bool(self._dirty) or self._serial != self._zone.serial

    def catch_up(self) -> Iterator[None]:
        """It yields after each name, for the caller to let other work in."""
        while self._dirty:
            batch, self._dirty = self._dirty, set()
            for key in batch:
                yield from self._rewrite(key)
        if self._serial != self._zone.serial:
            self.renew()

    def retry(self) -> Iterator[None]:
        """The failed writes, until one fails again."""
        for key in list(self._failed):
            yield from self._rewrite(key)
            if key in self._failed:
                return

    def renew(self) -> None:
        """Let the program answer for another lease, and free the outside answers that have expired."""
        zone, now = self._zone, time.monotonic()
        self._serial = zone.serial
        value = layout.state_value(now + self._lease, not self._failed, zone.origin, zone.nxdomain)
        self._state.put(layout.FIRST, value)
        for key in [key for key, expires in self._outside.items() if expires <= now]:
            self._forget(key)

    def holds(self, key: Key) -> bool:
        """Whether the program answers for this Service's name."""
        *_, (name, entry) = entries.of_service(self._view, key).items()
        name += self._zone.origin
        if key in self._failed or entry is None or entry.addresses is None or self._is_left_to_python(name):
            return False
        wire = layout.name_key(name)
        return wire is not None and all(
            len(addresses_answer(name, entry.addresses, qtype).records) < 2 or (wire, qtype) in self._stored
            for qtype in _TYPES
        )

    def remember(self, question: Question, resolved: Resolved) -> None:
        """For an outside name that was asked for again while its answer was in the cache."""
        # A reverse name may become the cluster's at any time.
        if question.type not in _TYPES or question.name[-1:] == ("arpa",):
            return
        if not (name := layout.name_key(question.name)):
            return
        key, now = layout.question_key(name, question), time.monotonic()
        if self._outside.get(key, 0) > now:
            return
        expires = now + resolved.ttl - 1  # The TTL was rounded up.
        if value := layout.answer_value(name, question, resolved.answer, expires):
            if len(self._outside) >= MAX_OUTSIDE:
                self._forget(next(iter(self._outside)))
            with suppress(OSError):
                self._answers.put(key, value)
                self._outside[key] = expires

    def flush(self) -> None:
        """For when the upstreams or the site's own names have changed."""
        for key in list(self._outside):
            self._forget(key)
        self._dirty.add(_APEX)

    def _forget(self, key: bytes) -> None:
        del self._outside[key]
        self._answers.discard(key)

    def _wanted(self, key: Key) -> Entries:
        if key[0]:
            return entries.of_service(self._view, key)
        if key != _APEX:
            return entries.of_namespace(self._view, key[1])
        # A name that is removed from the site's files stays with Python: that is slower, but never wrong.
        self._site_names |= self._zone.site_names_inside
        depth = len(self._zone.origin)
        excluded = (name[:-depth] for name in (*self._site_names, *self._zone.delegated))
        return entries.APEX | dict.fromkeys(excluded, LEFT_TO_PYTHON)

    def _rewrite(self, key: Key) -> Iterator[None]:
        wanted, written = self._wanted(key), self._below.pop(key, {})
        if key[0] and len(wanted) > 1:  # Before the first pause, so that `object_changed` can mark it again.
            self._below[key] = wanted
        is_whole, has_failed = True, key in self._failed
        for name, entry in (wanted | dict.fromkeys(written.keys() - wanted.keys())).items():
            if has_failed or name not in written or written[name] != entry:
                try:
                    self._write(name + self._zone.origin, entry)
                except OSError as error:
                    is_whole, self.failure = False, error.strerror or str(error)
                    self._set_failed(key, True)
                    self._discard(layout.name_key(name + self._zone.origin) or b"")
                yield
        self._set_failed(key, not is_whole)

    def _set_failed(self, key: Key, failed: bool) -> None:
        was_whole = not self._failed
        (self._failed.add if failed else self._failed.discard)(key)
        if was_whole != (not self._failed):
            self.failure = self.failure if self._failed else ""
            self.renew()

    def _is_left_to_python(self, name: Name) -> bool:
        return name in self._site_names or any(m.is_within(name, stub) for stub in self._zone.delegated)

    def _write(self, name: Name, entry: Entry | None) -> None:
        if not (wire := layout.name_key(name)):
            return
        if self._is_left_to_python(name) and (
            entry or name in self._site_names or name in self._zone.delegated
        ):
            entry = LEFT_TO_PYTHON
        addresses = entry and entry.addresses
        answers = [addresses_answer(name, addresses, qtype) if addresses else EMPTY for qtype in _TYPES]
        for qtype, answer in zip(_TYPES, answers, strict=True):
            if len(answer.records) > 1 or (wire, qtype) in self._stored:
                self._store(wire, Question(name, qtype), answer)
        if entry:
            self._map_of(wire).put(wire, layout.name_value(entry, *answers))
        else:
            self._discard(wire)

    def _discard(self, wire: bytes) -> None:
        self._map_of(wire).discard(wire)

    def _map_of(self, wire: bytes) -> Map:
        return self._names if len(wire) <= layout.SHORT_NAME_SIZE else self._long_names

    def _store(self, wire: bytes, question: Question, answer: Answer) -> None:
        """An answer that is too large, or finds no room, is left to Python."""
        key = layout.question_key(wire, question)
        with suppress(OSError):
            if len(answer.records) > 1 and (value := layout.answer_value(wire, question, answer)):
                self._answers.put(key, value)
                self._stored.add((wire, question.type))
                return
        self._answers.discard(key)
        self._stored.discard((wire, question.type))
