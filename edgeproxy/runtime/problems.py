"""What is wrong now. Parts report here instead of logging, so that a lasting fault is logged once."""

import logging
from collections.abc import Callable, Iterator

from msgspec import Struct

MAX_PROBLEMS = 1000  # Past this, further ones are not kept.

log = logging.getLogger("edgeproxy")


class ObjectRef(Struct, frozen=True):
    kind: str
    namespace: str
    name: str
    uid: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" if self.namespace else f"{self.kind} {self.name}"


class Problem(Struct, frozen=True):
    reason: str  # One CamelCase word, as in an Event: "UnreadableScope".
    subject: str  # What it is about: an object, a file, an address, a part of the agent.
    message: str  # The cause, and what to do about it.
    mistake_in: ObjectRef | None = None  # Set for a user's mistake, which also becomes an Event.


class Problems:
    def __init__(self) -> None:
        self.on_new: list[Callable[[Problem], None]] = []
        self._overflowed = False
        self._current: dict[tuple[str, str], Problem] = {}

    def __iter__(self) -> Iterator[Problem]:
        return iter(list(self._current.values()))

    def __len__(self) -> int:
        return len(self._current)

    def report(self, reason: str, subject: str | ObjectRef, message: str) -> None:
        """Give an ObjectRef as the subject only for a mistake that the object's owner can mend."""
        problem = Problem(reason, str(subject), message, subject if isinstance(subject, ObjectRef) else None)
        key = (reason, problem.subject)
        if self._current.get(key) == problem:
            return
        if key not in self._current and len(self._current) >= MAX_PROBLEMS:
            if not self._overflowed:
                log.warning("there are more than %d problems; further ones are not shown", MAX_PROBLEMS)
            self._overflowed = True
            return
        self._current[key] = problem
        log.warning("%s: %s", subject, message, extra={"reason": reason})
        for callback in self.on_new:
            callback(problem)

    def clear(self, reason: str, subject: str | ObjectRef) -> None:
        if self._current.pop((reason, str(subject)), None) is not None:
            log.info("%s: %s is resolved", subject, reason)

    def set(self, reason: str, subject: str | ObjectRef, message: str | None) -> None:
        """Report the problem, or clear it if there is no message."""
        if message:
            self.report(reason, subject, message)
        else:
            self.clear(reason, subject)
