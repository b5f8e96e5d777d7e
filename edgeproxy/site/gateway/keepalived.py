"""Runs keepalived, and hears from it which addresses this node has won.

Neither is of use without the other, so each is watched. If the agent dies or hangs, a watchdog process ends
keepalived, or it would go on winning an address that nobody sets up. If keepalived hangs, `failure` says so.
"""

import asyncio
import logging
import os
import re
import signal
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

from edgeproxy.site.gateway import election
from edgeproxy.site.gateway.election import SAFE_WORD, Election
from edgeproxy.site.gateway.timings import Timings

_MEMORY = Path("/dev/shm")  # Its files are here, so that a full or read-only disk does not cost the gateway.
_OPTIONS = ("--dont-fork", "--dont-respawn", "--vrrp", "--log-console", "--no-syslog")
_WATCHDOG = (
    'while read -rt "$1"; do :; done; kill "$2"'  # It takes a timeout and a pid, and reads heartbeats.
)

log = logging.getLogger(__name__)


class Keepalived:
    """One process. The constructor raises OSError if it cannot be started."""

    def __init__(
        self, wanted: Election, held: Collection[str], timings: Timings, changed: Callable[[], None]
    ) -> None:
        if not SAFE_WORD.fullmatch(wanted.link):
            raise OSError(0, f"keepalived cannot be given the link name {wanted.link!r}")
        self._timings, self._changed, self._inherited = timings, changed, frozenset(held)
        self._won: dict[str, bool] = {}
        self._spoken, self._failure, self._last_words = False, "", ""
        self._configuration, self._unread = "", b""
        self._fed_at, self._wakeups, self._idle_seconds = time.monotonic(), "", 0.0
        remove_files()  # A predecessor's keepalived has read what it needs.
        self._folder = folder = _MEMORY / f"{_prefix()}{os.urandom(8).hex()}"
        loop = asyncio.get_running_loop()
        with ExitStack() as undo:
            folder.mkdir(0o700)
            undo.callback(_remove, folder)
            os.mkfifo(folder / "states", 0o600)
            self._fifo = os.open(folder / "states", os.O_RDWR | os.O_NONBLOCK)
            undo.callback(os.close, self._fifo)
            self._configure(wanted)
            files = (f"--use-file={folder}/conf", f"--pid={folder}/pid", f"--vrrp_pid={folder}/vrrp-pid")
            self._process = undo.enter_context(self._spawn("keepalived", *_OPTIONS, *files))
            undo.callback(self._kill_silently)
            arguments = ("watchdog", str(timings.watchdog), str(self._process.pid))
            self._watchdog = undo.enter_context(self._spawn("bash", "-c", _WATCHDOG, *arguments))
            undo.callback(self._watchdog.kill)
            assert self._process.stdout and self._watchdog.stdin
            self._output, self._heartbeats = self._process.stdout.fileno(), self._watchdog.stdin.fileno()
            os.set_blocking(self._heartbeats, False)
            for descriptor, reader in ((self._fifo, self._read_states), (self._output, self._read_output)):
                loop.add_reader(descriptor, reader)
                undo.callback(loop.remove_reader, descriptor)
            undo.callback(self._fail, "it was stopped")
            self._undo = undo.pop_all()
        loop.call_later(timings.heartbeat, self._beat)

    @property
    def failure(self) -> str:
        """Why it no longer speaks for this node, or ""."""
        if not self._failure and (pause := time.monotonic() - self._fed_at) > self._timings.watchdog:
            self._failure = f"the agent stood still for {pause:.0f} s, so it left the election"
        return self._failure

    def has_won(self, address: str) -> bool | None:
        """None if it has never won. Every router starts as a backup, whatever it is about to become."""
        return self._won.get(election.name_of(address))

    def update(self, wanted: Election) -> None:
        """Raises OSError. It cannot reload until it has spoken, and `changed` is called when it has."""
        # A router that is taken out has lost, and must not come back as its address's owner.
        kept = {election.name_of(router.address) for router in wanted.routers}
        known = self._won.keys() | set(map(election.name_of, self._inherited))
        self._won |= dict.fromkeys(known - kept, False)
        if self._spoken and self._configure(wanted):
            self._signal(signal.SIGHUP)

    def resign(self) -> None:
        """With a goodbye, so that another member takes over at once."""
        self._signal(signal.SIGTERM)
        asyncio.get_running_loop().call_later(self._timings.restart, self.kill)

    def kill(self) -> None:
        """Without a goodbye, which would make another member take over from this node's next keepalived."""
        self._undo.close()

    def _spawn(self, *command: str) -> Popen[bytes]:
        environment = {"PATH": f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin", "TMPDIR": str(self._folder)}
        try:
            return Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env=environment)
        except FileNotFoundError as error:
            raise OSError(error.errno, f"install the package {command[0]}") from error

    def _signal(self, number: int) -> None:
        self._process.send_signal(number)
        self._process.send_signal(signal.SIGCONT)  # In case someone has stopped it.

    def _children(self) -> list[int]:
        """It has one, which runs VRRP."""
        with suppress(OSError):
            pid = self._process.pid
            return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
        return []

    def _kill_silently(self) -> None:
        self._process.send_signal(signal.SIGSTOP)
        for child in self._children():  # It would say goodbye if its parent died first.
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
        self._process.kill()

    def _fail(self, cause: str) -> None:
        self._failure = self.failure or cause
        self._changed()

    def _beat(self) -> None:
        """A working keepalived wakes for each advert that it sends or gets, which the kernel counts."""
        if self.failure:
            return self._changed()
        try:
            os.write(self._heartbeats, b"\n")
            status = "".join(Path(f"/proc/{child}/status").read_text() for child in self._children())
        except OSError:
            return self._fail("it or its watchdog has ended")
        earlier, self._wakeups = self._wakeups, "".join(re.findall(r"\nvoluntary_ctxt_switches.*", status))
        is_idle = self._wakeups and self._wakeups == earlier
        self._idle_seconds = self._idle_seconds + self._timings.heartbeat if is_idle else 0
        if self._idle_seconds >= self._timings.watchdog:
            return self._fail(f"it has not run for {self._idle_seconds:g} s")
        self._fed_at = time.monotonic()
        asyncio.get_running_loop().call_later(self._timings.heartbeat, self._beat)
        return None

    def _configure(self, wanted: Election) -> bool:
        """Return whether the file has changed."""
        inherited = [address for address in self._inherited if self.has_won(address) is None]
        text = election.configuration(wanted, inherited, self._folder / "states")
        if text == self._configuration:
            return False
        draft = self._folder / "conf.new"
        draft.write_text(text)
        draft.replace(self._folder / "conf")
        self._configuration = text
        return True

    def _read_states(self) -> None:
        """Each line is like: INSTANCE "name" MASTER 100"""
        *lines, self._unread = (self._unread[-256:] + os.read(self._fifo, 4096)).split(b"\n")
        for line in lines:
            match line.decode(errors="replace").replace('"', "").split():
                case ["INSTANCE", name, "MASTER", *_]:
                    self._won[name] = True
                case ["INSTANCE", name, "BACKUP" | "FAULT" | "DELETED", *_] if name in self._won:
                    self._won[name] = False
                case ["INSTANCE", name, "STOP", *_]:  # It is ending, or this router was taken out.
                    if self._won.get(name):
                        self._fail("it was told to stop")
        self._spoken = True
        self._changed()

    def _read_output(self) -> None:
        output = os.read(self._output, 4096)
        for line in output.decode(errors="replace").splitlines():
            self._last_words = line.partition(": ")[2][:200] or self._last_words
            log.debug("keepalived: %s", line)
        if not output:
            self._fail(f"it ended: {self._last_words}")
            self.kill()


def remove_files() -> None:
    """Those of every keepalived that an agent of this node has started."""
    for folder in _MEMORY.glob(f"{_prefix()}*"):
        _remove(folder)


def _prefix() -> str:
    return f"edgeproxy-{Path('/proc/self/ns/net').stat().st_ino}-"


def _remove(folder: Path) -> None:
    with suppress(OSError):
        if folder.lstat().st_uid == os.geteuid():  # Anyone may make a folder or a link there.
            for file in folder.iterdir():
                file.unlink()
            folder.rmdir()
