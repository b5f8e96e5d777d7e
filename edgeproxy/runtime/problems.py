"""What is wrong now. Parts report here instead of logging, so that a lasting fault is logged once."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec import Struct

MAX_PROBLEMS = 1000  # Past this, a reason keeps no more than its reserve.
RESERVED_PER_REASON = 20  # So that a flood of users' mistakes never hides a fault of another kind.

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
        self._counts: Counter[str] = Counter()  # By reason.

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
        is_new = key not in self._current
        if is_new and len(self._current) >= MAX_PROBLEMS and self._counts[reason] >= RESERVED_PER_REASON:
            if not self._overflowed:
                log.warning("there are more than %d problems; some are not shown", MAX_PROBLEMS)
            self._overflowed = True
            return
        self._current[key] = problem
        self._counts[reason] += is_new
        log.warning("%s: %s", subject, message, extra={"reason": reason})
        for callback in self.on_new:
            callback(problem)

    def clear(self, reason: str, subject: str | ObjectRef) -> None:
        if self._current.pop((reason, str(subject)), None) is not None:
            self._counts[reason] -= 1
            log.info("%s: %s is resolved", subject, reason)

    def set(self, reason: str, subject: str | ObjectRef, message: str | None) -> None:
        """Report the problem, or clear it if there is no message."""
        if message:
            self.report(reason, subject, message)
        else:
            self.clear(reason, subject)
