"""Which of a node's agents leads, and how a new one takes over with nothing lost.

The leader holds the state folder's lock, and listens on a socket in it. A successor that is ready asks for
the lead. The leader stops its work and sends the lock and every listening socket in one message, so queries
wait in the kernel meanwhile. It then stands by, and leads again if the lock falls free or the successor
stops answering.
"""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from edgeproxy.runtime.context import Context
from edgeproxy.runtime.state_lock import StateLock
from edgeproxy.runtime.tasks import run_together

_SOCKET = "handover.sock"
_PING, _TAKE = b"ping", b"take"
_ONLINE, _OFFLINE, _MORE, _DONE = b"online", b"offline", b"more", b"done"
_DESCRIPTORS_AT_ONCE = 200  # The kernel allows 253 in a message.
_POLL_SECONDS = 0.05
_HUNG_SECONDS = 4.0  # Short of a resolver's 5 s timeout.
_STOP_SECONDS = 60.0  # A leader first finishes the kernel write that it has begun.

log = logging.getLogger(__name__)


class Candidate(NamedTuple):
    """This agent, as the handover sees it."""

    lead: Callable[[], Coroutine[Any, Any, None]]  # The leader's work: endless, and safe to cancel.
    prepared: Callable[[], bool]  # Whether it could lead at once.
    online: Callable[[], bool]  # Whether its state is the source's, and not only the cache's.


class _StepDown(Exception):  # noqa: N818
    """Ends a turn as leader. It may carry the connection of the successor who asked."""

    def __init__(self, successor: socket.socket | None = None) -> None:
        self.successor = successor


class Handover:
    def __init__(self, context: Context, candidate: Candidate) -> None:
        self.leading = False
        self.succeeded_at: float | None = None  # When it took the lead from a living predecessor.
        self._context, self._candidate = context, candidate
        self._lock = StateLock(context.config.state_dir)
        self._has_led = False

    async def run(self) -> None:
        try:
            while True:
                await self._stand_by()
                self.leading = self._has_led = True
                try:
                    await run_together(
                        {"lead": self._candidate.lead(), "successors": self._await_successor()}
                    )
                except _StepDown as step:
                    if step.successor:
                        self._hand_to(step.successor)
                finally:
                    self.leading = False
        finally:
            self._lock.release()

    async def _stand_by(self) -> None:
        """Return once this agent should lead."""
        answered = time.monotonic()
        while not self._try_lock():
            if reply := await self._ping():
                answered = time.monotonic()
                # A successor that cannot reach the source is broken, unless the leader cannot either.
                fit = self._candidate.prepared() and (self._candidate.online() or reply == _OFFLINE)
                if fit and not self._has_led and await self._take_over():
                    return
            elif self._has_led and time.monotonic() - answered > _HUNG_SECONDS:
                log.warning("the leading agent does not answer; leading again until it does")
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _try_lock(self) -> bool:
        folder = self._lock.folder
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return self._lock.try_acquire()
        except OSError as error:
            self._cannot_hand_over(error)
            return True

    def _cannot_hand_over(self, error: OSError) -> None:
        message = f"{error.strerror}, so a new agent cannot take over from this one; stop it first"
        self._context.problems.report("NoHandover", str(self._lock.folder), message)

    @contextmanager
    def _socket(self) -> Iterator[tuple[socket.socket, str]]:
        """A new socket, and the leader's address by a path that is short however long the folder's is."""
        folder = os.open(self._lock.folder, os.O_PATH)
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as made:
                yield made, f"/proc/self/fd/{folder}/{_SOCKET}"
        finally:
            os.close(folder)

    async def _ping(self) -> bytes:
        with suppress(OSError), self._socket() as (leader, address):
            leader.connect(address)
            leader.send(_PING)
            await _readable(leader, 1)
            return leader.recv(16)
        return b""

    async def _take_over(self) -> bool:
        descriptors: list[int] = []
        word = _MORE
        with suppress(OSError), self._socket() as (leader, address):
            leader.connect(address)
            leader.send(_TAKE)
            while word == _MORE:
                await _readable(leader, _STOP_SECONDS)
                word, received, _, _ = socket.recv_fds(leader, 16, _DESCRIPTORS_AT_ONCE)
                descriptors += received
        if word == _DONE:
            self._lock.descriptor = descriptors.pop()
            os.set_inheritable(self._lock.descriptor, False)
            self.succeeded_at = time.monotonic()
            log.info("took over from the running agent")
        self._context.sockets.adopt(descriptors)
        return word == _DONE

    async def _await_successor(self) -> None:
        while self._lock.descriptor is None:  # Standing in for a leader that hangs, or with no folder at all.
            await asyncio.sleep(0.5)
            if not self._try_lock() and await self._ping():
                log.info("the leading agent answers; standing by again")
                raise _StepDown
        try:
            with self._socket() as (listener, address):
                (self._lock.folder / _SOCKET).unlink(missing_ok=True)
                os.fchmod(listener.fileno(), 0o600)  # The file takes this mode from the start.
                listener.bind(address)
                listener.listen()
                while True:
                    await self._answer((await asyncio.get_running_loop().sock_accept(listener))[0])
        except OSError as error:
            self._cannot_hand_over(error)
            await asyncio.Future()

    async def _answer(self, caller: socket.socket) -> None:
        with caller, suppress(OSError):
            await _readable(caller, 1)
            if caller.recv(16) == _TAKE:
                raise _StepDown(caller.dup())
            caller.send(_ONLINE if self._candidate.online() else _OFFLINE)

    def _hand_to(self, successor: socket.socket) -> None:
        sockets = self._context.sockets.descriptors()
        assert self._lock.descriptor is not None
        with successor, suppress(OSError):  # If it has gone, the lock is still ours, and we lead on.
            for start in range(0, len(sockets), _DESCRIPTORS_AT_ONCE):
                socket.send_fds(successor, [_MORE], sockets[start : start + _DESCRIPTORS_AT_ONCE])
            socket.send_fds(successor, [_DONE], [self._lock.descriptor])
            self._lock.release()
            log.info("handed over to a new agent; standing by")


async def _readable(connection: socket.socket, seconds: float) -> None:
    """Raises TimeoutError, which is an OSError."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), ready.set)
    try:
        async with asyncio.timeout(seconds):
            await ready.wait()
    finally:
        loop.remove_reader(connection.fileno())
