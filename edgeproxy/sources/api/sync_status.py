"""Merges the states of a source's reflectors: the store is current only while none is behind.

It also reports their errors as problems, one for each reason. `who` is any object that stands for a reporter.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from edgeproxy.cluster.records import Key
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.problems import ObjectRef
from edgeproxy.sources.api.errors import SourceError
from edgeproxy.sources.decode import Item, Resource
from edgeproxy.sources.freshness import Freshness


class SyncStatus:
    def __init__(self, context: Context, freshness: Freshness, subject: str) -> None:
        self._store, self._problems = context.store, context.problems
        self._freshness, self._subject = freshness, subject
        self._behind: set[object] = set()
        self._errors: dict[object, tuple[str, str]] = {}  # The reason and the message.
        self._faults: dict[object, dict[Key, ObjectRef]] = {}

    @contextmanager
    def tracking(self, who: object) -> Iterator[None]:
        self.behind(who)
        self._faults[who] = {}
        try:
            yield
        finally:
            self.forget(who)

    def forget(self, who: object) -> None:
        self._behind.discard(who)
        self._set_error(who, None)
        for subject in self._faults.pop(who, {}).values():
            self._problems.clear("BadObject", subject)

    def heard(self) -> None:
        self._freshness.heard()

    def behind(self, who: object) -> None:
        self._behind.add(who)
        self._freshness.fell_behind()

    def failed(self, who: object, error: SourceError) -> None:
        self._behind.add(who)
        self._freshness.link_lost()
        self._set_error(who, (error.reason, str(error)))

    def watching(self, who: object) -> None:
        self.heard()
        self._set_error(who, None)
        self.caught_up(who)

    def caught_up(self, who: object) -> None:
        self._behind.discard(who)
        if not self._behind and self._store.synced:
            self._freshness.caught_up()

    def note_faults(self, who: object, resource: Resource, listed: Iterable[Item]) -> None:
        faulty = {item.key: item for item in listed if item.fault}
        for key in self._faults.get(who, {}).keys() - faulty.keys():
            self._problems.clear("BadObject", self._faults[who].pop(key))
        for item in faulty.values():
            self.note_fault(who, resource, item)

    def note_fault(self, who: object, resource: Resource, item: Item, gone: bool = False) -> None:
        faults = self._faults.setdefault(who, {})
        if item.fault and not gone:
            subject = ObjectRef(resource.name, item.key[0], item.key[1] or "without a name", item.uid)
            faults[item.key] = subject
            self._problems.report("BadObject", subject if item.key[1] else str(subject), item.fault)
        elif item.key in faults:
            self._problems.clear("BadObject", faults.pop(item.key))

    def _set_error(self, who: object, error: tuple[str, str] | None) -> None:
        """Of several errors with one reason, the oldest is shown, so that the log does not flap."""
        reasons = {each[0] for each in (self._errors.get(who), error) if each}
        if error:
            self._errors[who] = error
        else:
            self._errors.pop(who, None)
        for reason in reasons:
            message = next((text for each, text in self._errors.values() if each == reason), None)
            self._problems.set(reason, self._subject, message)
