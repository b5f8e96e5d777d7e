"""The largest packet that a path carries, found by echoes of full size. No I/O.

Theory of operation. ICMP's "too big" is often filtered, and fragments are often dropped, so only an answer
counts. A *round* tries one size, its target. If that has no answer, it tries the target and every smaller
size a few times more. An answer to the target ends the round. If none comes, the MTU becomes the largest size
that was answered, provided that enough were answered to show that the path itself works.

Larger packets are then fragmented inside the tunnel, where no router can tell.
"""

from edgeproxy.site.wireguard.paths.actions import NEVER, Echo, Surroundings

# WireGuard adds 60 bytes (80 over IPv6), and 60 more on a relayed path, and pads to 16. These fit:
# any path over Ethernet; a direct one over 1400 bytes; a relayed one over 1400; and any over 1280.
SIZES = (1360, 1312, 1248, 1136)
FULL_SIZE = SIZES[0]
LARGE = 1100  # Smaller packets say nothing about the MTU.

_TRIES, _GRACE_TRIES, _ENOUGH_ANSWERS = 5, 2, 3


class Sizes:
    def __init__(self, around: Surroundings, to: str) -> None:
        self.mtu, self.due = FULL_SIZE, NEVER
        self._around, self._to = around, to
        self._checked_at = self._raised_at = -NEVER
        self._target, self._tries = FULL_SIZE, 0
        self._answers: list[int] = []

    @property
    def narrow(self) -> int:
        """The MTU, or 0 if full size fits."""
        return self.mtu if self.mtu < FULL_SIZE else 0

    def path_changed(self) -> None:
        self._checked_at = self._raised_at = -NEVER
        self.due = NEVER

    def check(self, now: float) -> None:
        """Begin a round. After a recent one it waits, since a sender that has stalled may not ask again."""
        timings = self._around.timings
        if self.due == NEVER:
            now = max(now, self._checked_at + timings.size_check)
            self._target = FULL_SIZE if now >= self._raised_at + timings.size_raise else self.mtu
            self._checked_at, self.due, self._tries, self._answers = now, now, 0, []

    def answered(self, size: int) -> None:
        if size in SIZES:
            self.mtu = max(self.mtu, size)
            if self.due != NEVER and self._tries and len(self._answers) < _TRIES * len(SIZES):
                self._answers.append(size)
                if size >= self._target:
                    self._end()

    def tick(self, now: float) -> None:
        if now < self.due:
            return
        if self._tries < _TRIES:
            for size in SIZES:
                if size == self._target or (self._tries and size < self._target):
                    self._around.do(Echo(self._to, size))
        self._tries += 1
        self.due = now + self._around.timings.size_try
        if self._tries > _TRIES + _GRACE_TRIES:
            self.due = NEVER
            if len(self._answers) >= _ENOUGH_ANSWERS:
                self.mtu = max(self._answers)
                self._end()

    def _end(self) -> None:
        self.due = NEVER
        if self._target == FULL_SIZE or self.mtu < self._target:
            self._raised_at = self._checked_at
