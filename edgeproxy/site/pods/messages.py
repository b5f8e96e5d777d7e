"""The two datagrams by which one member fetches another's statement. No I/O."""

import struct
from typing import NamedTuple

from edgeproxy.site.pods.statement import MAX_PODS, RECORD

PAGE_BYTES = 40 * RECORD.size  # With all headers, it fits the smallest MTU of IPv6.
MAX_PAGES = -(-MAX_PODS * RECORD.size // PAGE_BYTES)
ALL_PAGES = (1 << MAX_PAGES) - 1
NO_VERSION = bytes(8)

_ASK_MAGIC, _TELL_MAGIC = b"EPa1", b"EPt1"
_ASK = struct.Struct("!4s8s8s8s8s8sI")
_TELL = struct.Struct("!4s8s8sBB")


class Ask(NamedTuple):
    nonce: bytes
    asker: bytes  # The tags of the two nodes' names. DHCP may have given a member's address to another.
    asked: bytes
    own_version: bytes  # Of the asker's own statement. A new one makes the other ask in turn.
    known_version: bytes  # Of the statement that the asker has, whole or in part.
    missing: int  # A bit for each page of that one which it lacks.

    def encode(self) -> bytes:
        return _ASK.pack(_ASK_MAGIC, *self)


class Tell(NamedTuple):
    nonce: bytes
    version: bytes
    page: int = 0
    pages: int = 0  # 0: the records are the difference from the version that the asker has whole.
    records: bytes = b""

    def encode(self) -> bytes:
        return _TELL.pack(_TELL_MAGIC, *self[:4]) + self.records


def read_ask(datagram: bytes) -> Ask | None:
    if len(datagram) != _ASK.size or not datagram.startswith(_ASK_MAGIC):
        return None
    return Ask(*_ASK.unpack(datagram)[1:])


def read_tell(datagram: bytes) -> Tell | None:
    if len(datagram) < _TELL.size or not datagram.startswith(_TELL_MAGIC):
        return None
    _, nonce, version, page, pages = _TELL.unpack_from(datagram)
    records = datagram[_TELL.size :]
    if version == NO_VERSION or len(records) > PAGE_BYTES or len(records) % RECORD.size:
        return None
    sound = page < pages <= MAX_PAGES or page == pages == 0
    return Tell(nonce, version, page, pages, records) if sound else None


def answer(ask: Ask, version: bytes, statement: bytes, changes: bytes | None = None) -> list[Tell]:
    """What the asker lacks. `changes` is the difference from the version that it names, if that is known."""
    if changes is not None and not ask.missing and len(changes) <= PAGE_BYTES:
        return [Tell(ask.nonce, version, records=changes)]
    pages = [statement[at : at + PAGE_BYTES] for at in range(0, len(statement) or 1, PAGE_BYTES)]
    missing = ask.missing if ask.known_version == version else ALL_PAGES
    tells = [Tell(ask.nonce, version, at, len(pages), each) for at, each in enumerate(pages)]
    return [each for each in tells if missing >> each.page & 1] or tells
