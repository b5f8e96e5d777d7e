"""Clears stale flows after the rules have changed. Rule updates do not wait for it.

A sweep stops at once when this agent gives up the lead. The next leader checks the flows of every VIP that it
serves, but cannot know of VIPs that had just been removed, so those are left for it in the state folder.
"""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec import DecodeError, json

from edgeproxy.dataplane import conntrack
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import DnsListener, DnsRules, Frontend, Vip
from edgeproxy.dataplane.stale_flows import Sweep
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread

UNSWEPT_FILE = "unswept.json"

_PAUSE_SECONDS = 0.2  # Between sweeps, so that a run of changes shares one.
_RETRY_SECONDS = 2


class Sweeper:
    def __init__(self, context: Context, host: HostMonitor, frontends: Mapping[Vip, Frontend]) -> None:
        self.deleted = 0
        self._problems, self._host, self._frontends = context.problems, host, frontends
        self._marks = Marks(context.config.proxy.mark_mask)
        self._file = context.config.state_dir / UNSWEPT_FILE
        self._pending: dict[Vip, bool] = {}  # Whether all of the VIP's UDP flows must go.
        self._listeners: frozenset[DnsListener] = frozenset()
        self._knows_dns = asyncio.Event()  # Until then, a predecessor's queries in flight would look stale.
        self._wakeup = Wakeup()

    def check(self, vips: Iterable[Vip], all_flows: bool = False) -> None:
        """Call it only once the kernel has the new rules, or the next packet makes the same flow again."""
        for vip in vips:
            self._pending[vip] = all_flows or self._pending.get(vip, False)
        if self._pending:
            self._wakeup()

    def follow_dns(self, rules: DnsRules, first: bool) -> None:
        """Call it once the kernel has these rules. With `first`, a predecessor's DNS flows are spared."""
        listeners = frozenset(each for each in rules.listeners if each.tracked and each.vip.protocol == "udp")
        self.check(() if first else (each.vip for each in listeners ^ self._listeners), all_flows=True)
        self._listeners = listeners
        self._knows_dns.set()

    async def run(self, first_rules: asyncio.Event) -> None:
        await self._knows_dns.wait()
        await first_rules.wait()
        with suppress(OSError, DecodeError):
            self.check(json.decode(self._file.read_bytes(), type=list[Vip]))
        with suppress(OSError):
            self._file.unlink()
        try:
            while True:
                await self._wakeup.wait()
                await asyncio.sleep(_PAUSE_SECONDS if await self._sweep() else _RETRY_SECONDS)
        finally:
            if removed := [vip for vip in self._pending if vip not in self._frontends]:
                with suppress(OSError):  # On a full disk, their flows stay until their clients pause.
                    self._file.write_bytes(json.encode(removed))

    async def _sweep(self) -> bool:
        taken, self._pending, failure = self._pending, {}, None
        to_flush = {vip for vip, all_flows in taken.items() if all_flows}
        frontends = {vip: self._frontends.get(vip) for vip in taken}
        sweep = Sweep(frontends, self._host.facts.addresses, self._listeners, to_flush)
        try:
            self.deleted += await in_thread(conntrack.delete_stale, sweep, self._marks)
            taken, to_flush = {}, set()
        except OSError as error:
            failure = f"cannot clear stale flows: {error}"
        finally:  # What has failed, or was interrupted, is tried again.
            self.check(taken)
            self.check(to_flush, all_flows=True)
        self._problems.set("ConntrackFailed", "conntrack", failure)
        return failure is None
