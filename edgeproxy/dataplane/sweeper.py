"""Clears stale flows after the rules have changed, off the path of rule updates."""

import asyncio
from collections.abc import Iterable

from edgeproxy.dataplane.claims import Claims
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import DnsListener, DnsRules, Vip
from edgeproxy.dataplane.stale_flows import Sweep
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.tasks import Wakeup, in_thread

_PAUSE_SECONDS = 0.2  # Between sweeps, so that a run of changes shares one.
_RETRY_SECONDS = 2


class Sweeper:
    def __init__(self, vips: Claims, host: HostMonitor, problems: Problems, marks: Marks) -> None:
        self.deleted = 0
        self._vips, self._host, self._problems, self._marks = vips, host, problems, marks
        self._pending: set[Vip] = set()
        self._listeners: frozenset[DnsListener] = frozenset()
        self._knows_dns = asyncio.Event()  # Until then, a predecessor's queries in flight would look stale.
        self._rearranged: set[Vip] = set()
        self._wakeup = Wakeup()

    def check(self, vips: Iterable[Vip]) -> None:
        """Call it only once the kernel has the new rules, or the next packet makes the same flow again."""
        self._pending.update(vips)
        if self._pending:
            self._wakeup()

    def follow_dns(self, rules: DnsRules, first: bool) -> None:
        """Likewise, for the flows of DNS. `first` spares those that a predecessor began."""
        listeners = frozenset(each for each in rules.listeners if each.tracked and each.vip.protocol == "udp")
        changed = set() if first else {each.vip for each in listeners ^ self._listeners}
        self._listeners = listeners
        self._knows_dns.set()
        self._rearranged |= changed
        self.check(changed)

    async def run(self) -> None:
        await self._knows_dns.wait()
        while True:
            await self._wakeup.wait()
            vips, self._pending = self._pending, set()
            rearranged, self._rearranged = self._rearranged, set()
            holders = {vip: self._vips.holders.get(vip) for vip in vips}
            sweep = Sweep(holders, self._host.facts.addresses, self._listeners, rearranged)
            try:
                self.deleted += await in_thread(_delete_stale, sweep, self._marks)
            except OSError as error:
                self._problems.report("ConntrackFailed", "conntrack", f"cannot clear stale flows: {error}")
                self._rearranged |= rearranged
                self.check(vips)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._problems.clear("ConntrackFailed", "conntrack")
                await asyncio.sleep(_PAUSE_SECONDS)
            del vips, holders, sweep


def _delete_stale(sweep: Sweep, marks: Marks) -> int:
    from edgeproxy.dataplane import conntrack  # Keeps pyroute2's import off the way to the first rules.

    return conntrack.delete_stale(sweep, marks)
