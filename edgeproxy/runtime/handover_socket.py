"""The socket on which the leading agent answers the others. `handover` has the theory.

Each call is a connection that carries one word. `take` is answered with descriptors, an agent under
`--standby` obeys `leave`, and any other word is a ping. Release 0.1 speaks the same words, except that its
pings do not say who is asking. In the names below, `release` means an agent of that release.
"""

import asyncio
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

FILE_NAME = "handover.sock"

_CANDIDATE, _STANDBY, _RELEASE, _TAKE = b"candidate", b"standby", b"ping", b"take"
_ONLINE, _OFFLINE, _STARTING, _BACKED = b"online", b"offline", b"starting", b"backed"
_MORE, _DONE, _LEAVE = b"more", b"done", b"leave"
_MAX_BYTES = 64
_DESCRIPTORS_AT_ONCE = 200  # The kernel allows 253 in a message.
_CREDENTIALS = struct.Struct("iII")  # struct ucred: the pid, uid and gid.

# A turn of the event loop that has taken this much processor time is taken for an endless one.
_MAX_TURN_CPU_SECONDS = 2
_MIN_CPU_SHARE = 0.005  # A turn that gets less is waiting for something else than a processor.


class Answer(NamedTuple):
    online: bool
    starting: bool = False  # It is not ready yet, so its predecessor should go on listening.
    has_standby: bool = False


async def ping(folder: Path, has_led: bool, seconds: float) -> Answer | None:
    with suppress(OSError), _call(folder, _STANDBY if has_led else _CANDIDATE) as leader:
        await _readable(leader, seconds)
        if words := leader.recv(_MAX_BYTES).split():
            return Answer(_ONLINE in words, _STARTING in words, _BACKED in words)
    return None


def ask_to_leave(folder: Path, seconds: float) -> bool | None:
    """Whether the leader will give up the lock, or None if none answers. It blocks."""
    with suppress(OSError), _call(folder, _LEAVE) as leader:
        leader.settimeout(seconds)
        if words := leader.recv(_MAX_BYTES):
            return words == _DONE
    return None


async def take_over(folder: Path) -> tuple[list[int], int | None]:
    """The leader's listening sockets and its lock. There is no timeout: if it dies, the call ends."""
    descriptors: list[int] = []
    word = _MORE
    with suppress(OSError), _call(folder, _TAKE) as leader:
        while word == _MORE:
            await _readable(leader, None)
            word, received, _, _ = socket.recv_fds(leader, _MAX_BYTES, _DESCRIPTORS_AT_ONCE)
            descriptors += received
    if word != _DONE:
        return descriptors, None
    os.set_inheritable(descriptors[-1], False)
    return descriptors[:-1], descriptors[-1]


def hand_over(successor: socket.socket, sockets: Sequence[int], lock: int) -> None:
    for start in range(0, len(sockets), _DESCRIPTORS_AT_ONCE):
        socket.send_fds(successor, [_MORE], sockets[start : start + _DESCRIPTORS_AT_ONCE])
    socket.send_fds(successor, [_DONE], [lock])


class Pulse:
    """Tells an event loop that is slow from one that has hung, by the processor time of its thread."""

    def __init__(self, ask_to_turn: Callable[[], object]) -> None:
        self._ask_to_turn = ask_to_turn  # The loop then calls `turned`.
        self._asked: tuple[float, float] | None = None  # Both clocks at that moment.
        self._cpu = 0.0

    def turned(self) -> None:
        self._asked = None

    def is_alive(self, now: float, cpu: float) -> bool:
        asked, has_run, self._cpu = self._asked, cpu > self._cpu, cpu
        if asked is None:
            self._asked = now, cpu
            self._ask_to_turn()
            return True
        return has_run and _MIN_CPU_SHARE * (now - asked[0]) <= cpu - asked[1] < _MAX_TURN_CPU_SECONDS


class Server:
    """It answers from a thread, since on a starved processor one turn of the loop can outlast any timeout."""

    clock: Callable[[], float] = staticmethod(time.monotonic)  # The loop's stands still during a turn.

    def __init__(
        self, folder: Path, hung_seconds: float, answer: Callable[[], Answer], called: Callable[[], None]
    ) -> None:
        """`answer` is called in the thread. `called` is called in the loop, soon after each call."""
        self.successor: socket.socket | None = None  # The connection of one that has asked for the lead.
        self.release_stood_in = False  # The owner clears it.
        self.on_leave: Callable[[], None] | None = None  # Only an owner that sets it can be asked to leave.
        self._folder, self._hung_seconds, self._answer, self._called = folder, hung_seconds, answer, called
        self._listener: socket.socket | None = None
        self._loop = asyncio.get_running_loop()
        self._loop_cpu = time.pthread_getcpuclockid(threading.get_ident())
        self._pulse = Pulse(lambda: self._loop.call_soon_threadsafe(self._turned))
        self._standby_heard_at = float("-inf")
        self._release_answered_at: float | None = None
        self._release_is_stopping = False

    @property
    def has_standby(self) -> bool:
        return self.clock() - self._standby_heard_at < self._hung_seconds

    @property
    def release_is_calling(self) -> bool:
        return self._release_answered_at is not None

    @property
    def release_stands_in(self) -> bool:
        """It begins when it has had no answer for a while. After one, it pings again once it has stopped."""
        return self._release_is_overdue() or self._release_is_stopping

    def open(self, has_standby: bool) -> None:
        """Raises OSError."""
        self._listener = _listen(self._folder)
        if has_standby:
            self._standby_heard_at = self.clock()
        self._start(self._listener)

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            with listener:
                self._stop(listener)
        if self.successor:
            self.successor.close()
        self.successor, self.release_stood_in = None, False
        self._forget_release()

    def _start(self, listener: socket.socket) -> None:
        self._thread = threading.Thread(target=self._serve, args=[listener], name="handover", daemon=True)
        self._thread.start()

    def _stop(self, listener: socket.socket) -> None:
        listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread.
        self._thread.join()

    def _serve(self, listener: socket.socket) -> None:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while self._listener:
            if not poller.poll(1000 * self._hung_seconds / 2 if self.release_is_calling else None):
                self._forget_release()  # It pings many times a second, so it has exited.
            elif self._listener and not self._accept(listener):
                time.sleep(0.05)  # Out of descriptors, for now.

    def _accept(self, listener: socket.socket) -> bool:
        try:
            caller, _ = listener.accept()
        except OSError:
            return False
        with caller, suppress(OSError):
            _require_same_user(caller)
            caller.settimeout(1)
            self._reply(caller, caller.recv(_MAX_BYTES))
        return True

    def _reply(self, caller: socket.socket, word: bytes) -> None:
        if word in (_STANDBY, _RELEASE):
            self._standby_heard_at = self.clock()
        answer = self._answer()
        if word == _LEAVE and self.on_leave:
            caller.send(_DONE)
            self._loop.call_soon_threadsafe(self.on_leave)
        elif word == _TAKE and not (answer.starting or self.successor):
            self.successor = caller.dup()
            self._loop.call_soon_threadsafe(self._called)
        elif word != _TAKE and self._pulse.is_alive(self.clock(), time.clock_gettime(self._loop_cpu)):
            words = [_ONLINE if answer.online else _OFFLINE]
            if word != _RELEASE:
                words += [_STARTING] * answer.starting + [_BACKED] * answer.has_standby
            caller.send(b" ".join(words))
            if word == _RELEASE:
                self._release_is_stopping = overdue = self._release_is_overdue()
                self.release_stood_in |= overdue
                self._release_answered_at = self.clock()

    def _turned(self) -> None:
        self._pulse.turned()
        self._called()

    def _release_is_overdue(self) -> bool:
        answered_at = self._release_answered_at
        return answered_at is not None and self.clock() - answered_at > self._hung_seconds

    def _forget_release(self) -> None:
        self._release_answered_at, self._release_is_stopping = None, False


@contextmanager
def _addresses(folder: Path) -> Iterator[tuple[str, str]]:
    """The socket's file, by a path that is always short enough, and an abstract name that needs no disk."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        status = os.fstat(descriptor)
        yield f"/proc/self/fd/{descriptor}/{FILE_NAME}", f"\0edgeproxy-{status.st_dev}-{status.st_ino}"
    finally:
        os.close(descriptor)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _listen(folder: Path) -> socket.socket:
    with _new_socket() as listener, _addresses(folder) as (file, abstract):
        try:
            Path(file).unlink(missing_ok=True)
            os.fchmod(listener.fileno(), 0o600)  # The file takes this mode from the start.
            listener.bind(file)
        except OSError:  # The disk is full or read-only.
            listener.bind(abstract)
        listener.listen()
        return listener.dup()


@contextmanager
def _call(folder: Path, word: bytes) -> Iterator[socket.socket]:
    with _new_socket() as leader:
        with _addresses(folder) as (file, abstract):
            if leader.connect_ex(file):
                leader.connect(abstract)
        _require_same_user(leader)
        leader.send(word)
        yield leader


def _require_same_user(connection: socket.socket) -> None:
    """An abstract name has no permissions."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
        raise PermissionError


async def _readable(connection: socket.socket, seconds: float | None) -> None:
    """Raises TimeoutError, which is an OSError."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), ready.set)
    try:
        async with asyncio.timeout(seconds):
            await ready.wait()
    finally:
        loop.remove_reader(connection.fileno())
