"""A statement: all that a node says of its own pods, as the bytes that travel and are kept. No I/O.

It has one record for each pod: a tag for its name, then its IPv4 and its IPv6 address. An address that the
pod lacks is all zeros, so a pod that is gone has only its tag. The LAN sees no names, and no record can be
malformed.
"""

import hashlib
import struct
from collections.abc import Mapping
from itertools import islice
from typing import TypeAlias

from edgeproxy.cluster.records import Key
from edgeproxy.site.ip import packed

MAX_PODS = 1000  # A kubelet runs 110 by default.
RECORD = struct.Struct("!8s4s16s")

Pods: TypeAlias = dict[bytes, tuple[bytes, ...]]  # By a pod's tag, its addresses. A gone pod has none.


def tag_of(*names: str) -> bytes:
    return hashlib.blake2s("/".join(names).encode(errors="replace"), digest_size=8).digest()


def pack(pods: Mapping[Key, tuple[str, ...]]) -> bytes:
    """The first MAX_PODS of them."""
    records = []
    for pod, addresses in islice(pods.items(), MAX_PODS):
        by_size = {len(each): each for each in map(packed, reversed(addresses))}
        records.append(RECORD.pack(tag_of(*pod), by_size.get(4, b""), by_size.get(16, b"")))
    return b"".join(sorted(records))


def difference(one: bytes, other: bytes) -> bytes:
    """The records that are in just one of them. The difference of that and either is the other."""
    records = {*RECORD.iter_unpack(one)} ^ {*RECORD.iter_unpack(other)}
    return b"".join(RECORD.pack(*each) for each in sorted(records))


def unpack(statement: bytes) -> Pods:
    return {tag: tuple(filter(any, addresses)) for tag, *addresses in RECORD.iter_unpack(statement)}
