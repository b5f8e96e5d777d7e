"""One network namespace: its commands, sockets and processes."""

import ctypes
import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeproxy.lab import sandbox
from edgeproxy.lab.pace import scaled

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


class Process:
    """A program running in the lab, with its output in a file."""

    def __init__(self, command: Sequence[str | Path], log: Path, env: Mapping[str, str]) -> None:
        self.log = log
        with log.open("ab") as output:
            self.popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **env},
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self.popen.pid

    @property
    def running(self) -> bool:
        return self.popen.poll() is None

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def stop(self) -> int:
        self.popen.terminate()
        return self.popen.wait(scaled(30))

    def kill(self) -> None:
        """As a container dies: the process and its children, at once."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()


class Netns:
    def __init__(self, name: str, folder: Path) -> None:
        if not sandbox.inside():
            raise RuntimeError("a lab must run inside edgeproxy.lab.sandbox")
        self.name = name
        self.folder = folder
        self.id = f"{name}.{folder.name}.{os.getpid()}"  # Its name for `ip netns`, unique among labs.
        self.path = Path("/run/netns", self.id)
        self.processes: list[Process] = []
        self._create()

    def _create(self) -> None:
        subprocess.run(["ip", "netns", "add", self.id], check=True)
        self.sysctl({"net.ipv6.conf.all.accept_dad": 0, "net.ipv6.conf.default.accept_dad": 0})
        self.ip("link set lo up")

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Move this thread here. Sockets and processes made meanwhile stay here."""
        with Path("/proc/thread-self/ns/net").open() as home, self.path.open() as target:
            _setns(target.fileno())
            try:
                yield
            finally:
                _setns(home.fileno())

    def socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        with self.entered():
            return socket.socket(family, kind, protocol)

    def attempt(self, *command: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
        with self.entered():
            return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=scaled(120))

    def run(self, *command: str | Path, stdin: str = "") -> str:
        done = self.attempt(*command, stdin=stdin)
        if done.returncode:
            raise RuntimeError(f"{self.name}: {' '.join(map(str, command))}: {done.stderr or done.stdout}")
        return done.stdout

    def ip(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", stdin="\n".join(lines) + "\n")

    def nft(self, script: str) -> str:
        return self.run("nft", "-f", "-", stdin=script + "\n")

    def sysctl(self, values: Mapping[str, int]) -> None:
        with self.entered():
            for key, value in values.items():
                Path("/proc/sys", key.replace(".", "/")).write_text(str(value))

    def start(self, label: str, *command: str | Path, env: Mapping[str, str] | None = None) -> Process:
        log = self.folder / f"{self.name}-{label}-{len(self.processes)}.log"
        with self.entered():
            self.processes.append(Process(command, log, env or {}))
        return self.processes[-1]

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        if self.path.exists():
            subprocess.run(["ip", "netns", "delete", self.id], check=True)


def _setns(descriptor: int) -> None:
    if _libc.setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
