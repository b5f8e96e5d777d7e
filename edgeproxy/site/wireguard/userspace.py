"""wireguard-go, for a kernel that has no WireGuard. Every call blocks.

It is driven through a socket in the state folder, so a new agent simply goes on with the process that its
predecessor started. When that one dies with its pod, the leader starts another. The tun link is persistent,
so routes and whatever is bound to it stay, and only the sessions are lost.
"""

import fcntl
import os
import socket
import struct
import subprocess
import time
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Final

from edgeproxy.dataplane.model import WIREGUARD_LINK
from edgeproxy.runtime import programs
from edgeproxy.site.wireguard.paths.actions import NEVER, Reading, Remove, Write, describe

SOCKET_NAME = "wireguard-go.sock"
TUN_MISSING, PROGRAM_MISSING, NO_RUN_FOLDER = (
    "WireGuardTunMissing",
    "WireGuardGoMissing",
    "WireGuardGoNoFolder",
)
# It has no limit of its own, and keeps 64 KiB for each packet that waits. Starting it again costs a
# handshake, where the pod's limit would cost the node its DNS too.
MAX_RESIDENT_BYTES = 128 << 20

_TUN = "/dev/net/tun"
_TUNSETIFF, _TUNSETPERSIST, _IFF_TUN = 0x400454CA, 0x400454CB, 1  # linux/if_tun.h
_RUN_FOLDER = Path("/var/run/wireguard")  # wireguard-go ends unless this has a file with its link's name.
_REPLY_SECONDS = 10
_NO_MODULE = "the kernel has no WireGuard, and"

_children: list[subprocess.Popen[bytes]] = []


class DeviceError(OSError):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class UserspaceDevice:
    kind: Final = "wireguard-go"

    def __init__(self, state_dir: Path) -> None:
        _children[:] = [child for child in _children if child.poll() is None]
        folders = (state_dir, _RUN_FOLDER)  # The second serves when the disk is full or read-only.
        with ExitStack() as undo:
            connection = _connect(folders) or _start(folders)
            self._connection = undo.enter_context(connection)
            self._idle = undo.enter_context(_connect(folders) or connection.dup())
            undo.pop_all()

    @property
    def lifeline(self) -> int:
        return self._idle.fileno()

    def configure(self, private_key: bytes, port: int) -> None:
        settings = [f"private_key={private_key.hex()}"]
        if f"listen_port={port}" not in self._ask(["get=1"]):  # Setting it closes the socket for a moment.
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as trial:
                trial.bind(("", port))  # wireguard-go would not tell of a conflict while its link is down.
            settings.append(f"listen_port={port}")
        self._ask(["set=1", *settings])

    def read(self) -> dict[str, Reading]:
        if any(_resident_bytes(child) > MAX_RESIDENT_BYTES for child in _children):
            self._kill()
            raise OSError(f"wireguard-go held over {MAX_RESIDENT_BYTES >> 20} MiB")
        peers: dict[str, dict[str, str]] = {}
        fields: dict[str, str] = {}
        for line in self._ask(["get=1"]):
            name, _, value = line.partition("=")
            if name == "public_key":
                fields = peers[value] = {}
            fields[name] = value
        now = time.time()
        return {
            b2a_base64(bytes.fromhex(key), newline=False).decode(): _reading(each, now)
            for key, each in peers.items()
        }

    def write(self, changes: Sequence[Write | Remove]) -> None:
        self._ask(["set=1", *(line for change in changes for line in _lines(change))])

    def close(self) -> None:
        self._connection.close()
        self._idle.close()

    def _ask(self, lines: Sequence[str]) -> list[str]:
        reply = bytearray()
        try:
            self._connection.sendall("\n".join([*lines, "", ""]).encode())
            while not reply.endswith(b"\n\n"):
                if not (piece := self._connection.recv(1 << 16)):
                    raise ConnectionResetError
                reply += piece
        except TimeoutError:
            self._kill()
            raise OSError(f"wireguard-go did not answer for {_REPLY_SECONDS} s") from None
        except ConnectionError:
            raise OSError("wireguard-go has ended") from None
        *body, last = reply.decode().split()
        if code := abs(int(last.removeprefix("errno="))):
            raise OSError(code, f"wireguard-go: {os.strerror(code)}")
        return body

    def _kill(self) -> None:
        """Only one that this agent has started. Another pod's is out of reach."""
        while _children:
            with _children.pop() as child:
                child.kill()


def _resident_bytes(child: subprocess.Popen[bytes]) -> int:
    if child.poll() is not None:
        return 0
    return int(Path(f"/proc/{child.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _reading(fields: dict[str, str], now: float) -> Reading:
    host, _, port = fields.get("endpoint", "").rpartition(":")
    endpoint = (host.strip("[]").partition("%")[0], int(port)) if host else None
    seconds = int(fields["last_handshake_time_sec"])
    return Reading(endpoint, max(0, now - seconds) if seconds else NEVER, int(fields["rx_bytes"]))


def _lines(change: Write | Remove) -> Iterator[str]:
    peer = f"public_key={a2b_base64(change.key).hex()}"
    if isinstance(change, Remove) or change.afresh:
        yield from (peer, "remove=true")
    if isinstance(change, Remove):
        return
    yield peer
    if change.endpoint:
        yield f"endpoint={describe(change.endpoint)}"
    if change.keepalive is not None:
        yield f"persistent_keepalive_interval={change.keepalive}"
    if change.allowed is not None:
        yield "replace_allowed_ips=true"
        yield from (f"allowed_ip={each}" for each in change.allowed)


@contextmanager
def _socket_in(folder: Path) -> Iterator[str]:
    """A socket's path must be short, and the folder's may not be."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET_NAME}"
    finally:
        os.close(descriptor)


def _connect(folders: Sequence[Path]) -> socket.socket | None:
    for folder in folders:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection, _socket_in(folder) as path:
            connection.settimeout(_REPLY_SECONDS)
            connection.connect(path)
            return connection.dup()
    return None


def _start(folders: Sequence[Path]) -> socket.socket:
    if not (program := programs.find("wireguard-go")):
        raise DeviceError(PROGRAM_MISSING, f"{_NO_MODULE} wireguard-go is not installed: install either")
    with _open_tun() as tun, _listen(folders) as listener:
        settings = {"WG_TUN_FD": tun, "WG_UAPI_FD": listener.fileno(), "WG_PROCESS_FOREGROUND": 1}
        # It would log each packet that it cannot send, for as long as the uplink is down.
        environment = {name: str(value) for name, value in settings.items()} | {"LOG_LEVEL": "silent"}
        _children.append(
            subprocess.Popen(
                [program, WIREGUARD_LINK],
                stdin=subprocess.DEVNULL,
                pass_fds=(tun, listener.fileno()),
                env=environment,
            )
        )
        if not (connection := _connect(folders)):
            raise OSError("the socket of wireguard-go has gone")
        return connection


@contextmanager
def _open_tun() -> Iterator[int]:
    try:
        tun = os.open(_TUN, os.O_RDWR)
    except OSError as error:
        remedy = "load the module wireguard, or load tun and let the agent's container use that device"
        raise DeviceError(
            TUN_MISSING, f"{_NO_MODULE} {_TUN} cannot be opened ({error.strerror}): {remedy}"
        ) from error
    try:
        fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", WIREGUARD_LINK.encode(), _IFF_TUN))
        fcntl.ioctl(tun, _TUNSETPERSIST, 1)
        yield tun
    finally:
        os.close(tun)


@contextmanager
def _listen(folders: Sequence[Path]) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        os.fchmod(listener.fileno(), 0o600)  # Whoever connects can read the private key.
        try:
            _RUN_FOLDER.mkdir(exist_ok=True)
            folder = next((each for each in folders[:-1] if _binds(listener, each)), folders[-1])
            if folder == folders[-1]:
                _bind(listener, folder)
            # As a link to the socket, the file also lets `wg show` work.
            draft = _RUN_FOLDER / f"{WIREGUARD_LINK}.{os.urandom(4).hex()}"
            draft.symlink_to(folder.absolute() / SOCKET_NAME)
            draft.replace(_RUN_FOLDER / f"{WIREGUARD_LINK}.sock")
        except OSError as error:
            message = f"wireguard-go needs to write in {_RUN_FOLDER} ({error.strerror}): mount a folder there"
            raise DeviceError(NO_RUN_FOLDER, message) from error
        listener.listen()
        yield listener


def _bind(listener: socket.socket, folder: Path) -> None:
    with _socket_in(folder) as path:
        Path(path).unlink(missing_ok=True)
        listener.bind(path)


def _binds(listener: socket.socket, folder: Path) -> bool:
    with suppress(OSError):
        _bind(listener, folder)
        return True
    return False
