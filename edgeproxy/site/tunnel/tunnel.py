"""Keeps the kernel's tunnel equal to a layout.

Each pass reads what the kernel has, and writes the difference. A pass follows a new layout, a failure, or a
kernel event that concerns our links, routes or rules. With no layout wanted, nothing is watched.
"""

import asyncio
import socket
import struct
from typing import NamedTuple

from edgeproxy.cluster.records import FAMILIES, Family, socket_family
from edgeproxy.dataplane.model import FAR_LINK, HOP_LINK
from edgeproxy.host import netlink
from edgeproxy.host.links import delete_link, index_of
from edgeproxy.host.netlink import ADDRESS, NEIGHBOUR, NETCONF, RULE, Netlink
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.tasks import Wakeup, in_thread
from edgeproxy.site.tunnel import entries, priorities, routing, vxlan
from edgeproxy.site.tunnel.entries import Entry
from edgeproxy.site.tunnel.layout import DIRECT_VNI, RELAY_LINK, RELAY_VNI, Layout, wanted
from edgeproxy.site.tunnel.priorities import Place

# RTNLGRP_...: links, neighbours, traffic control, then addresses, routes and rules, and IPv4's settings.
_EVENT_GROUPS = sum(1 << group - 1 for group in (1, 3, 4, 5, 7, 8, 9, 11, 19, 24))
_LINKS = (RELAY_LINK, HOP_LINK, FAR_LINK)
_ALL_LINKS = 0xFFFFFFFF
_PAUSE_SECONDS = 0.3  # After events that do not concern us, so that a busy host costs little.
_SETTLE_SECONDS = 0.05  # For a burst to end. Our rules should be back in place before a VPN has restarted.
_RETRY_SECONDS = 2


class Layouts(NamedTuple):
    near: Layout | None = None
    far: Layout | None = None  # The hops that WireGuard carries.


class Outcome(NamedTuple):
    removed: list[str]  # Links.
    places: dict[Family, Place]


class Tunnel:
    def __init__(self, problems: Problems) -> None:
        self.applied = Layouts()
        self._problems = problems
        self._wanted = Layouts()
        self._links: set[int] = set()
        self._reader = routing.Reader()
        self._wakeup = Wakeup()

    def want(self, layouts: Layouts) -> None:
        if layouts != self._wanted:
            self._wanted = layouts
            self._wakeup()

    async def run(self) -> None:
        while True:
            while not any(self._wanted):
                await self._wakeup.wait(None if await self.sync() else _RETRY_SECONDS)
            with netlink.subscribe(_EVENT_GROUPS) as events:
                while any(self._wanted):
                    if await self.sync():
                        await self._until_changed(events)
                    else:
                        await self._wakeup.wait(_RETRY_SECONDS)

    async def sync(self) -> bool:
        """One pass, which must not overlap `run`. Return whether it worked."""
        layouts, failure = self._wanted, None
        try:
            self._report_places((await in_thread(apply, *layouts, self._reader)).places)
            self.applied = layouts
        except OSError as error:
            failure = (
                f"cannot set it up: {error.strerror}. It needs the kernel modules vxlan,"
                " sch_ingress, cls_u32 and act_mirred, and its UDP port"
            )
        self._links = {index_of(name) for name in _LINKS} - {0}
        self._problems.set("TunnelFailed", "the tunnel to other nodes", failure)
        return failure is None

    def _report_places(self, places: dict[Family, Place]) -> None:
        for family in FAMILIES:
            ahead = ", ".join(map(str, places[family].behind)) if family in places else ""
            message = (
                f"ours find no room ahead of priority {ahead}, and a hop's packet that such a rule takes is"
                " dropped; give it a priority of 10 or more"
            )
            self._problems.set("RuleAhead", f"IPv{family} routing rules", message if ahead else None)

    async def _until_changed(self, events: socket.socket) -> None:
        """Our own writes count too, so each is followed by a reading that finds nothing to do."""
        loop = asyncio.get_running_loop()
        while True:
            loop.add_reader(events.fileno(), self._wakeup)
            try:
                await self._wakeup.wait()
            finally:
                loop.remove_reader(events.fileno())
            if self._wanted != self.applied:
                return
            await self._wakeup.wait(_SETTLE_SECONDS)
            changed = netlink.drain(events, self._concerns) or self._wanted != self.applied
            if changed or await self._wakeup.wait(_PAUSE_SECONDS):
                return

    def _concerns(self, event: netlink.Message) -> bool:
        kind, body = event.kind & ~3, event.body  # RTM_DEL... counts as the RTM_NEW... before it.
        if kind == NETCONF:
            return struct.unpack_from("I", body, 8)[0] in (*self._links, _ALL_LINKS)
        if kind == NEIGHBOUR:  # `is_ours` would miss one that is being deleted, which is no longer permanent.
            return struct.unpack_from("I", body, 4)[0] in self._links
        if kind == RULE and routing.read_foreign_rule(body).priority < priorities.USUAL + priorities.COUNT:
            return True
        # The kernel silently drops the routes that have a deleted address as their source.
        return event.kind == ADDRESS + 1 or routing.is_ours(kind, body, self._links)


def apply(near: Layout | None, far: Layout | None = None, reader: routing.Reader | None = None) -> Outcome:
    """Write the difference. With no layout, it removes everything."""
    layouts = [each for each in (near, far) if each]
    with Netlink() as kernel:
        kept = [each.link for each in layouts] + [RELAY_LINK for each in layouts if each.can_relay]
        removed = [name for name in _LINKS if name not in kept and delete_link(name)]
        relay = 0
        links: set[int] = set()
        goal: list[Entry] = []
        places: dict[Family, Place] = {}
        spared: set[Entry] = set()
        rules = kernel.dump(RULE, bytes(12))
        for layout in layouts:
            links.add(hop := vxlan.keep(kernel, layout.link, DIRECT_VNI, layout.own.identity.mac, layout))
            vxlan.relax_rp_filter(layout.link)
            if layout.can_relay:
                # A MAC of its own, since a link drops the frames that bear its address as their source.
                mac = b"\x06" + layout.own.identity.mac[1:]
                links.add(relay := vxlan.keep(kernel, RELAY_LINK, RELAY_VNI, mac, layout))
            families: list[Family] = [4, 6] if vxlan.has_ipv6(layout.link) else [4]
            places |= {family: _place(layouts, family, rules) for family in families if family not in places}
            firsts = {family: places[family].first for family in families}
            by_port = any(map(routing.names_owner, rules))
            goal += wanted(layout, hop, relay if layout.can_relay else 0, firsts, by_port)
            # An earlier release's flows depend on these, until `masqueraded` has dealt with them.
            spared |= {entries.address(hop, layout.own.identity.tunnel_address(each)) for each in families}
        present = (reader or routing.Reader()).read(kernel, rules, links)
        routing.reconcile(kernel, goal, present - spared)
        if relay:
            vxlan.reflect(kernel, relay)
        return Outcome(removed, places)


def _place(layouts: list[Layout], family: Family, rules: list[bytes]) -> Place:
    foreign = [
        routing.read_foreign_rule(body)
        for body in rules
        if body[0] == socket_family(family) and not routing.is_ours(RULE, body, set())
    ]
    marks = [each.marks.of_hop(to.hop) for each in layouts for to in each.remotes.values() if to.hop]
    return priorities.place(foreign, marks)
