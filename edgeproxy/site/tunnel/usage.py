"""Finds out when a tunnel that was built for a relay is no longer in use.

Theory of operation. The tunnel is watched for one period at a time. It is unused if, in a whole period,
nobody has asked for it and no frame has come in, and the kernel tracks no flow that began on it. Such a flow
keeps to the tunnel for life, however quiet it is, and even after the direct link has healed.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path

from msgspec import Struct

from edgeproxy.dataplane import conntrack
from edgeproxy.dataplane.model import HOP_LINK
from edgeproxy.host import netlink
from edgeproxy.host.netlink import DUMP, unpack
from edgeproxy.site.ip import packed
from edgeproxy.site.tunnel.layout import RELAY_LINK

# linux/netfilter/nfnetlink_conntrack.h
_REPLY_TUPLE, _ADDRESSES = 2, 1


class Timings(Struct, frozen=True):
    """The periods, in seconds."""

    never_used: float = 10  # A member that needs it asks every 2 s.
    used: float = 120  # Long enough for the agents at both ends to restart while the flows are quiet.


class Usage:
    def __init__(
        self, frames: Callable[[], int], has_flows: Callable[[], Awaitable[bool]], timings: Timings
    ) -> None:
        self.asked_for = False  # In this period.
        self._frames, self._has_flows, self._timings = frames, has_flows, timings

    async def until_unused(self) -> None:
        while True:
            self.asked_for, frames = False, self._frames()
            await asyncio.sleep(self._timings.used if frames else self._timings.never_used)
            if self._is_quiet(frames) and not await self._has_flows() and self._is_quiet(frames):
                return

    def _is_quiet(self, frames: int) -> bool:
        return not self.asked_for and frames == self._frames()


def frames_received() -> int:
    table = Path("/proc/thread-self/net/dev").read_text(errors="replace")  # A link's name is any bytes.
    rows = (line.partition(":") for line in table.splitlines())
    return sum(int(counts.split()[1]) for link, _, counts in rows if link.strip() in (HOP_LINK, RELAY_LINK))


def tracks_flows(addresses: Collection[str]) -> bool:
    """Whether the kernel tracks a flow with one of these addresses, or cannot say. It blocks."""
    wanted = set(map(packed, addresses))
    try:
        for body in conntrack.dump(netlink.request(conntrack.GET, DUMP, bytes(4))):  # Of every family.
            reply = unpack(unpack(body[4:])[_REPLY_TUPLE])
            if not wanted.isdisjoint(unpack(reply[_ADDRESSES]).values()):
                return True
    except OSError:
        return True
    return False
