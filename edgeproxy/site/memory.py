"""What an agent has found out about its site, kept so that the next one starts from there."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from edgeproxy.dataplane.model import MAX_HOP_ID
from edgeproxy.site.probes import DeadPort, KnownPeer, PodMemory

FILE_NAME = "site.json"
_MAX_BYTES = 8 << 20


class Memory(Struct, frozen=True):
    node: str = ""
    hops: dict[str, int] = {}
    peers: dict[str, KnownPeer] = {}
    dead_ports: frozenset[DeadPort] = frozenset()
    gateways: frozenset[str] = frozenset()  # Addresses that no stranger on the LAN answers.
    pods: PodMemory = PodMemory()


def load(state_dir: Path, node: str) -> Memory:
    """All of it can be found out again, so a file that cannot be used is simply passed over."""
    try:
        with (state_dir / FILE_NAME).open("rb") as file:
            memory = msgspec.json.decode(file.read(_MAX_BYTES), type=Memory)
    except (OSError, ValueError, RecursionError):
        return Memory(node)
    sound = {hop for hop in memory.hops.values() if 0 < hop <= MAX_HOP_ID}
    return memory if memory.node == node and len(sound) == len(memory.hops) else Memory(node)


def save(state_dir: Path, memory: Memory) -> None:
    """A power cut may leave the file as it was before, but whole: the next boot needs what it has of pods."""
    draft = state_dir / f"{FILE_NAME}.new"
    with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(msgspec.json.encode(memory))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(state_dir / FILE_NAME)
