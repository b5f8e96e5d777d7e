"""Runs keepalived, and hears from it which addresses this node has won."""

import asyncio
import errno
import logging
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from edgeproxy.site.gateway import election
from edgeproxy.site.gateway.election import SAFE_WORD, Election

FOLDER = "keepalived"

_STOP_SECONDS = 3
# If the agent is killed, keepalived must not go on claiming an address in its name.
_DIES_WITH_AGENT = ("--pdeathsig", "KILL")
_OPTIONS = ("--dont-fork", "--dont-respawn", "--vrrp", "--log-console", "--no-syslog")

log = logging.getLogger(__name__)


class Keepalived:
    """One process. The constructor raises OSError if it cannot be started."""

    def __init__(
        self, state_dir: Path, wanted: Election, held: Collection[str], changed: Callable[[], None]
    ) -> None:
        self.ended = False
        self.last_words = ""
        self._spoken = False
        self._won: dict[str, bool] = {}
        self._changed, self._inherited = changed, frozenset(held)
        self._configuration, self._unread = "", b""
        path = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
        setpriv, keepalived = _find("setpriv", "util-linux", path), _find("keepalived", "keepalived", path)
        self._folder = folder = _make_folder(state_dir)
        self._fifo = -1
        try:
            os.mkfifo(folder / "states", 0o600)
            self._fifo = os.open(folder / "states", os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC)
            self._configure(wanted)
            self._process = subprocess.Popen(
                [
                    *(setpriv, *_DIES_WITH_AGENT, keepalived, *_OPTIONS),
                    *(f"--use-file={folder}/conf", f"--pid={folder}/pid", f"--vrrp_pid={folder}/vrrp-pid"),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={"PATH": path, "TMPDIR": str(folder)},
            )
        except OSError:
            self._remove_files()
            raise
        assert self._process.stdout
        self._output = self._process.stdout
        loop = asyncio.get_running_loop()
        loop.add_reader(self._fifo, self._read_states)
        loop.add_reader(self._output.fileno(), self._read_output)

    def has_won(self, address: str) -> bool | None:
        """None if it has never won. Every router starts as a backup, whatever it is about to become."""
        return self._won.get(election.name_of(address))

    def update(self, wanted: Election) -> None:
        """Until it has spoken, keepalived may not handle the signal yet. The caller is told when it does."""
        # A router that is taken out has lost, and must not come back as its address's owner.
        kept = {election.name_of(router.address) for router in wanted.routers}
        known = self._won.keys() | set(map(election.name_of, self._inherited))
        self._won |= dict.fromkeys(known - kept, False)
        if self._spoken and self._configure(wanted):
            self._process.send_signal(signal.SIGHUP)

    def resign(self) -> None:
        """With a goodbye, so that another member takes over at once."""
        self._process.terminate()
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self.kill)

    def kill(self) -> None:
        """Without a goodbye, which would make another member take over from this node's next agent."""
        if self._output.closed:
            return
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._fifo)
        loop.remove_reader(self._output.fileno())
        # The child says goodbye when its parent dies, so it goes first.
        self._process.send_signal(signal.SIGSTOP)
        with suppress(OSError):
            for child in (
                Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text().split()
            ):
                os.kill(int(child), signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._output.close()
        self._remove_files()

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

    def _remove_files(self) -> None:
        if self._fifo >= 0:
            os.close(self._fifo)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read_states(self) -> None:
        """Each line is like: INSTANCE "name" MASTER 100"""
        *lines, self._unread = (self._unread[-256:] + os.read(self._fifo, 4096)).split(b"\n")
        for line in lines:
            match line.decode(errors="replace").split():
                case ["INSTANCE", name, "MASTER", *_]:
                    self._won[name.strip('"')] = True
                case ["INSTANCE", name, "BACKUP" | "FAULT" | "STOP" | "DELETED", *_] if (
                    name.strip('"') in self._won
                ):
                    self._won[name.strip('"')] = False
        self._spoken = True
        self._changed()

    def _read_output(self) -> None:
        output = os.read(self._output.fileno(), 4096)
        for line in output.decode(errors="replace").splitlines():
            self.last_words = line.partition(": ")[2][:200] or self.last_words
            log.debug("keepalived: %s", line)
        if not output:
            self.ended = True
            self.kill()
            self.last_words = self.last_words or f"exit status {self._process.returncode}"
            self._changed()


def _find(program: str, package: str, path: str) -> str:
    if found := shutil.which(program, path=path):
        return found
    raise OSError(errno.ENOENT, f"install the package {package}")


def _make_folder(state_dir: Path) -> Path:
    """A full or read-only disk must not cost the gateway, so /dev/shm stands in for it."""
    parent = state_dir.absolute() / FOLDER
    if SAFE_WORD.fullmatch(str(parent)):
        with suppress(OSError):
            shutil.rmtree(parent, ignore_errors=True)  # A predecessor's keepalived has read what it needs.
            parent.mkdir(0o700, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=parent))
            (folder / "conf").write_text("\n")
            return folder
    return Path(tempfile.mkdtemp(prefix="edgeproxy-", dir="/dev/shm"))
