"""Which of a node's agents writes to the kernel, and how a new one takes over with nothing lost.

Theory of operation

The *leader* holds the state folder's lock, and answers pings on a socket. Every other agent pings it.

    candidate ── takes over, or finds the lock free ──▶ leader ◀── finds the lock free ──┐
                                                          │ hands over                   │
                                                          ▼                              │
                     stand-in ◀── the leader is silent ── standby ───────────────────────┘
                              ─── the leader answers ───▶

A candidate that is prepared asks for the lead. The leader stops writing, and sends it the lock and every
listening socket. Both then read those sockets until the new leader is ready, so no query waits for either.

A leader that hangs keeps its lock, so the lock alone cannot say who may write. Leaders and stand-ins
therefore write in *terms*. The latest term wins: an agent that wakes to find a later one writes nothing more
in its own. A leader then begins a new term, and waits for the stand-in to end the earlier one.

Release 0.1 knows no terms. `handover_socket` works out from its pings when it stands in.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from typing import Any, NamedTuple

from edgeproxy.runtime import handover_socket, tasks
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.handover_socket import Answer, Server
from edgeproxy.runtime.state_lock import StateLock, Term
from edgeproxy.runtime.tasks import SupersededError, Wakeup, run_together

log = logging.getLogger(__name__)

_Job = Callable[[], Coroutine[Any, Any, None]]


class Timings(NamedTuple):
    poll: float = 0.05  # Between pings. It is how soon a standby notices that the leader has died.
    reply: float = 1  # The wait for one answer.
    hung: float = 4  # A leader that is silent for this long has hung. A resolver gives up after 5 s.
    max_patience: float = 32  # A standby waits twice as long each time that the leader was only slow.
    head_start: float = 1  # A candidate leaves a free lock to a standby, which has the sockets.


class Candidate(NamedTuple):
    """This agent, as the handover sees it."""

    write: _Job  # What only one agent may do at a time. Endless, and safe to cancel.
    listen: _Job  # Serves the listening sockets, which agents may share. Likewise.
    retire: _Job  # Ends what `write` left running to bridge the gap until a successor is ready.
    prepared: Callable[[], bool]  # Whether it could lead at once.
    online: Callable[[], bool]  # Whether its state is the source's, and not only the cache's.


class _Interrupt(Exception):  # noqa: N818
    """One job raises it to end those that run beside it."""


class Handover:
    def __init__(
        self, context: Context, candidate: Candidate, timings: Timings, server: type[Server] = Server
    ) -> None:
        self.writing = False
        self.on_probation = False  # It took over from a living agent. The owner clears this once it is ready.
        self._context, self._candidate, self._timings = context, candidate, timings
        self._folder = folder = context.config.state_dir
        self._lock, self._term, self._called = StateLock(folder), Term(folder), Wakeup()
        self._server = server(folder, timings.hung, self._answer, self._called)
        self._has_led = self._no_folder = self._release_stands_by = False
        self._patience = timings.hung
        self._listening, self._listening_changed = False, Wakeup()

    @property
    def has_standby(self) -> bool:
        """Whether an earlier agent would lead again if this one exited."""
        return self._server.has_standby

    @property
    def can_give_back(self) -> bool:
        return self.on_probation and self.has_standby

    async def run(self) -> None:
        """When it is cancelled, the listeners are the last to stop."""
        await run_together({"roles": self._take_roles()}, {"listeners": self._keep_listening()})

    async def _take_roles(self) -> None:
        try:
            while True:
                await self._stand_by()
                self._has_led = True
                await (self._lead() if self._lock.held else self._stand_in())
        finally:
            self._term.end()
            self._lock.release()
            await self._candidate.retire()

    async def _stand_by(self) -> None:
        """As a candidate or a standby. Returns with the lock, or else in a stand-in's term."""
        loop, timings = asyncio.get_running_loop(), self._timings
        silence, defer_until = 0.0, 0.0
        while True:
            began = loop.time()
            if began >= defer_until and (self._try_lock() or self._no_folder):
                return
            if answer := await handover_socket.ping(self._folder, self._has_led, timings.reply):
                silence = 0
                if self._has_led:
                    if self._listening and not answer.starting:
                        await self._candidate.retire()
                        self._listen(False)
                elif self._may_take_over(answer) and await self._take_over():
                    return
                elif answer.has_standby:
                    defer_until = loop.time() + timings.head_start
            elif self._has_led and silence > timings.hung:
                if not self._listening:
                    self._listen(True)
                is_due = silence > self._patience and not self._release_stands_by
                if is_due and self._term.begin(standing_in=True):
                    return
            await asyncio.sleep(timings.poll)
            if not answer:  # The time for which this agent was itself frozen says nothing about the leader.
                silence += min(loop.time() - began, timings.reply + timings.poll)

    def _may_take_over(self, leader: Answer) -> bool:
        # A candidate that cannot reach the source is broken, unless the leader cannot either.
        fit = self._candidate.prepared() and (self._candidate.online() or not leader.online)
        return fit and not leader.starting

    async def _take_over(self) -> bool:
        sockets, lock = await handover_socket.take_over(self._folder)
        self._context.sockets.adopt(sockets)
        if lock is not None:
            self._lock.descriptor, self.on_probation = lock, True
            log.info("took over from the running agent")
        return self._lock.held

    async def _lead(self) -> None:
        server, took_over = self._server, self.on_probation

        async def until_relieved() -> None:
            while not server.successor and self._may_write():
                await self._called.wait()

        with closing(server):
            try:
                server.open(took_over)
                self._context.problems.clear("NoHandover", str(self._folder))
            except OSError as error:
                self._cannot_hand_over(error)
            while not server.successor:
                self._term.begin()
                self._listen(True)
                await self._await_stand_in()
                await self._write_until(until_relieved)
                if not server.successor:
                    log.warning("another agent stood in while this one did not answer; leading again")
            successor, server.successor = server.successor, None
            # It would stand in for the successor regardless of terms, so this agent must not.
            self._release_stands_by = took_over and server.release_is_calling
        self._hand_to(successor)

    async def _await_stand_in(self) -> None:
        """Let it finish the write that it has begun, unless it has hung in its turn."""
        for _ in range(round(self._timings.hung / self._timings.poll)):
            if not (self._term.overlaps or self._server.release_stands_in):
                break
            await asyncio.sleep(self._timings.poll)
        self._server.release_stood_in = False

    def _hand_to(self, successor: socket.socket) -> None:
        assert self._lock.descriptor is not None
        with successor, suppress(OSError):  # If it has gone, the lock is still ours, and we lead on.
            self._context.sockets.clear_priorities()
            handover_socket.hand_over(successor, self._context.sockets.descriptors(), self._lock.descriptor)
            self._lock.release()
            self.on_probation = False
            log.info("handed over to a new agent; standing by")

    async def _stand_in(self) -> None:
        """Also for an agent whose state folder cannot be opened, and so has no lock to take."""

        async def until_relieved() -> None:
            while self._may_write() and not self._try_lock():
                if await handover_socket.ping(self._folder, True, self._timings.reply):
                    return
                await asyncio.sleep(self._timings.reply if self._no_folder else self._timings.poll)

        if not self._no_folder:
            log.warning("the leading agent does not answer; leading again until it does")
        self._listen(True)
        await self._write_until(until_relieved)
        if not self._lock.held:
            log.info("the leading agent answers; standing by again")
            self._patience = min(2 * self._patience, self._timings.max_patience)

    async def _write_until(self, relieved: _Job) -> None:
        """The rest of one term."""

        async def write() -> None:
            tasks.may_write.set(self._may_write)
            await self._candidate.write()

        self.writing = True
        try:
            with suppress(_Interrupt, SupersededError):
                await run_together({"write": write(), "term": _interrupt_after(relieved)})
        finally:
            self.writing = False
            self._term.end()

    def _may_write(self) -> bool:
        """Worker threads ask this too, before each step."""
        return not (self._term.superseded or self._server.release_stood_in or self._server.release_stands_in)

    def _answer(self) -> Answer:
        self._may_write()  # An answer ends a stand-in's term, so this is the last chance to notice it.
        return Answer(self._candidate.online(), self.can_give_back, self.has_standby)

    def _listen(self, wanted: bool) -> None:
        """Listeners that run already start afresh, and so tell each new term's writers of their ports."""
        self._listening = wanted
        self._listening_changed()

    async def _keep_listening(self) -> None:
        changed = self._listening_changed.wait
        await changed()
        while True:
            if self._listening:
                with suppress(_Interrupt):
                    await run_together({"listen": self._candidate.listen(), "end": _interrupt_after(changed)})
            else:
                await changed()

    def _try_lock(self) -> bool:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.try_acquire()
            self._no_folder = False
        except OSError as error:
            self._cannot_hand_over(error)
            self._no_folder = True
        return self._lock.held

    def _cannot_hand_over(self, error: OSError) -> None:
        message = f"{error.strerror}, so a new agent cannot take over from this one; stop it first"
        self._context.problems.report("NoHandover", str(self._folder), message)


async def _interrupt_after(job: Callable[[], Coroutine[Any, Any, object]]) -> None:
    await job()
    raise _Interrupt
