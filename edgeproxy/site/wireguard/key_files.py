"""This node's private key, and its peers' pinned keys, in the state folder. Every call blocks.

Each file is written under another name, flushed, and only then given its own. So a power cut leaves the old
content or the new, never a part.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from edgeproxy.runtime import programs
from edgeproxy.site.wireguard.identity import Identity, is_key, is_sound, numbers_for
from edgeproxy.site.wireguard.keyring import Pin

PEERS_FILE = "wireguard-peers.json"

_MAX_KEY_BYTES = 1024
_MAX_PEERS_BYTES = 8 << 20  # Over twice what the most pins and callers take, with the longest names.
_WG_SECONDS = 30


class Saved(Struct, frozen=True):
    node: str
    number: int
    pins: dict[str, Pin] = {}
    callers: dict[str, Identity | None] = {}


def private_key_path(state_dir: Path, node: str) -> Path:
    """The name depends on the node's, so that machines cloned from one disk image do not share a key."""
    digest = hashlib.blake2s(node.encode(errors="replace"), digest_size=4).hexdigest()
    return state_dir / f"wireguard-{digest}.key"


def ensure_key(path: Path) -> str:
    """Make the private key if there is none, and return the public one. Raises OSError."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):  # Another process was quicker, and its key stands.
            _write(path, _wg("genkey").encode(), replace=False)
    with path.open("rb") as file:
        content = file.read(_MAX_KEY_BYTES)
        if os.fstat(file.fileno()).st_mode & 0o077:
            os.fchmod(file.fileno(), 0o600)
    if not is_key(private := content.decode("utf-8-sig", errors="replace").strip()):
        # A new key would need an administrator's acceptance, and a backup may still have this one.
        raise OSError(f"{path} is not a WireGuard key: restore it, or delete it and accept the new key")
    if not content.startswith(private.encode()):  # An editor has put something first, which `wg` refuses.
        _write(path, f"{private}\n".encode(), replace=True)
    return _wg("pubkey", private).strip()


def load(state_dir: Path, node: str) -> Saved:
    """Raises OSError if the file is there and cannot be used."""
    fresh = Saved(node, numbers_for(node)[0])
    try:
        with (state_dir / PEERS_FILE).open("rb") as file:
            saved = msgspec.json.decode(file.read(_MAX_PEERS_BYTES), type=Saved)
    except FileNotFoundError:
        return fresh
    except (ValueError, RecursionError, msgspec.MsgspecError):
        raise OSError("it is damaged") from None
    if saved.node != node:
        return fresh
    pinned = (Identity(name, pin.number, pin.key) for name, pin in saved.pins.items())
    peers = (*pinned, *filter(None, saved.callers.values()))
    if saved.number not in numbers_for(node) or not all(map(is_sound, peers)):
        raise OSError("it is damaged")
    return saved


def number_in(state_dir: Path, node: str) -> int:
    """The number that the agent last had, or else the one that it tries first."""
    try:
        return load(state_dir, node).number
    except OSError:
        return numbers_for(node)[0]


def save(state_dir: Path, saved: Saved) -> None:
    _write(state_dir / PEERS_FILE, msgspec.json.encode(saved), replace=True)


def _wg(command: str, stdin: str = "") -> str:
    """A key passes only through its standard input and output, never its arguments."""
    if not (program := programs.find("wg")):
        raise OSError("the program wg is missing: install wireguard-tools")
    return programs.run([program, command], _WG_SECONDS, stdin)


def _write(path: Path, content: bytes, replace: bool) -> None:
    # Processes that race to make the key must not share a draft, and each pod's process ids start from 1.
    draft = path.with_name(f"{path.name}.{'new' if replace else os.urandom(4).hex()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
