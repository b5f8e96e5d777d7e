"""Keeps the kernel's tunnel equal to a layout."""

import asyncio
import socket
import struct
from contextlib import suppress

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.model import HOP_LINK
from edgeproxy.host import netlink
from edgeproxy.host.links import delete_link
from edgeproxy.host.netlink import ADDRESS, NEIGHBOUR, NETCONF, ROUTE, RULE, Netlink
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.tasks import Wakeup, in_thread
from edgeproxy.site.kernel import entries, vxlan
from edgeproxy.site.kernel.entries import Entry
from edgeproxy.site.kernel.layout import DIRECT_VNI, RELAY_LINK, RELAY_VNI, Layout, wanted

# RTNLGRP_...: links, neighbours, traffic control, then addresses, routes and rules, and IPv4's settings.
_EVENT_GROUPS = sum(1 << group - 1 for group in (1, 3, 4, 5, 7, 8, 9, 11, 19, 24))
_ALL_LINKS = 0xFFFFFFFF
_PAUSE_SECONDS = 0.3  # Between looks at the events, however many the host has.
_RETRY_SECONDS = 2


class Tunnel:
    def __init__(self, problems: Problems) -> None:
        self.applied: Layout | None = None
        self._problems = problems
        self._wanted: Layout | None = None
        self._links: set[int] = set()
        self._wakeup = Wakeup()

    def want(self, layout: Layout | None) -> None:
        if layout != self._wanted:
            self._wanted = layout
            self._wakeup()

    async def run(self) -> None:
        while True:
            while self._wanted is None:
                await self._wakeup.wait(None if await self._sync() else _RETRY_SECONDS)
            with netlink.open_socket() as events:
                events.setblocking(False)
                events.bind((0, _EVENT_GROUPS))
                while self._wanted is not None:
                    if await self._sync():
                        await self._until_changed(events)
                    else:
                        await self._wakeup.wait(_RETRY_SECONDS)

    async def _sync(self) -> bool:
        layout, failure = self._wanted, None
        try:
            await in_thread(apply, layout)
            self.applied = layout
        except OSError as error:
            failure = (
                f"cannot set it up: {error.strerror}. It needs the kernel modules vxlan,"
                " sch_ingress, cls_u32 and act_mirred, and its UDP port"
            )
        self._links = {vxlan.index_of(name) for name in (HOP_LINK, RELAY_LINK)} - {0}
        self._problems.set("TunnelFailed", "the tunnel to other nodes", failure)
        return failure is None

    async def _until_changed(self, events: socket.socket) -> None:
        """Our own writes count too, so each is followed by a reading that finds nothing to do."""
        loop = asyncio.get_running_loop()
        while not await self._wakeup.wait(_PAUSE_SECONDS) and not self._concerned(events):
            layout = self._wanted
            loop.add_reader(events.fileno(), self._wakeup)
            try:
                await self._wakeup.wait()
            finally:
                loop.remove_reader(events.fileno())
            if self._wanted is not layout:
                return

    def _concerned(self, events: socket.socket) -> bool:
        concerned = False
        while True:
            try:
                concerned |= any(self._concerns(each.kind, each.body) for each in netlink.receive(events))
            except BlockingIOError:
                return concerned
            except OSError:
                concerned = True  # Events were lost.

    def _concerns(self, kind: int, body: bytes) -> bool:
        if kind & ~3 == NETCONF:
            return struct.unpack_from("I", body, 8)[0] in (*self._links, _ALL_LINKS)
        if kind & ~3 == NEIGHBOUR:  # One that is being deleted is no longer permanent.
            return struct.unpack_from("I", body, 4)[0] in self._links
        return entries.is_ours(kind & ~3, body, self._links)


def apply(layout: Layout | None) -> list[str]:
    """Write the difference, and return the names of the links removed. None removes everything."""
    with Netlink() as kernel:
        kept = [] if layout is None else [HOP_LINK, RELAY_LINK] if layout.can_relay else [HOP_LINK]
        removed = [name for name in (RELAY_LINK, HOP_LINK) if name not in kept and delete_link(name)]
        hop = relay = 0
        goal: dict[Entry, None] = {}
        if layout:
            hop = vxlan.keep(kernel, HOP_LINK, DIRECT_VNI, layout.own.mac, layout)
            vxlan.relax_rp_filter(kernel, HOP_LINK)
            if layout.can_relay:
                # A MAC of its own, since a link drops the frames that bear its address as their source.
                relay = vxlan.keep(kernel, RELAY_LINK, RELAY_VNI, b"\x06" + layout.own.mac[1:], layout)
            families: list[Family] = [4, 6] if vxlan.has_ipv6(HOP_LINK) else [4]
            goal = dict.fromkeys(wanted(layout, hop, relay, families))
        _reconcile(kernel, goal, {hop, relay} - {0})
        if relay:
            vxlan.reflect(kernel, relay)
        return removed


def _reconcile(kernel: Netlink, goal: dict[Entry, None], links: set[int]) -> None:
    present = _read(kernel, links)
    extra = present - goal.keys()
    _delete(kernel, [entry for entry in extra if not entry.is_forwarding])
    failure: OSError | None = None
    for entry in goal:
        if entry not in present:
            try:
                kernel.new(entry.kind, entry.body())
            except OSError as error:
                failure = error  # One node's odd address must not cost the others their hops.
    # A forwarding entry that has changed was replaced just now, with no gap, and this misses it.
    _delete(kernel, [entry for entry in extra if entry.is_forwarding])
    if failure:
        raise failure


def _read(kernel: Netlink, links: set[int]) -> set[Entry]:
    dumps = [(RULE, socket.AF_UNSPEC)]
    if links:
        dumps += [(kind, socket.AF_UNSPEC) for kind in (ADDRESS, ROUTE, NEIGHBOUR)]
        dumps.append((NEIGHBOUR, socket.AF_BRIDGE))
    return {
        entries.read(kind, body)
        for kind, family in dumps
        for body in kernel.dump(kind, bytes((family,)) + bytes(7 if kind == ADDRESS else 11))
        if entries.is_ours(kind, body, links)
    }


def _delete(kernel: Netlink, unwanted: list[Entry]) -> None:
    for entry in unwanted:
        with suppress(OSError):  # It has gone already, with something that it depended on.
            kernel.delete(entry.kind, entry.body())
