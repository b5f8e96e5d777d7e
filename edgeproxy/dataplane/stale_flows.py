"""Which tracked flows must go after the rules have changed. No I/O."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import NamedTuple

from msgspec import Struct

from edgeproxy.dataplane.model import ANY_LOCAL, DnsListener, Frontend, Verdict, Vip


class Flow(NamedTuple):
    vip: Vip  # What the client asked for.
    address: str  # Where the flow really goes.
    port: int
    hop: int
    replied: bool


class Sweep(Struct):
    vips: Mapping[Vip, Frontend | None]  # Those to check, and what each leads to now.
    local_addresses: Collection[str]
    listeners: Collection[DnsListener] = ()  # The DNS listeners whose flows are tracked.
    to_flush: Collection[Vip] = ()  # DNS VIPs whose takeover has changed: all of their UDP flows go.
    _allowed: dict[Vip, set[tuple[str, int, int]]] = {}  # Built for a VIP when its first flow is met.

    def is_stale(self, flow: Flow) -> bool:
        vip = flow.vip
        if vip not in self.vips and vip.address in self.local_addresses:
            vip = vip._replace(address=ANY_LOCAL)
        if vip not in self.vips or (vip.protocol != "udp" and flow.replied):
            return False  # An established connection is never cut.
        if vip.protocol == "udp" and vip in self.to_flush:
            return True  # A flow does not say which link it came by, so all start anew.
        if any((each.vip, vip.address, each.filtered_port) == flow[:3] for each in self.listeners):
            return False
        frontend = self.vips[vip]
        if (flow.address, flow.port) == (flow.vip.address, flow.vip.port):
            # It began before the rules did, and would pass them by for as long as it lives.
            return frontend is not None and frontend.action is not Verdict.IGNORE
        if frontend is None or frontend.action is Verdict.IGNORE:
            return vip.protocol == "udp"
        if vip not in self._allowed:
            targets = chain(frontend.lingering, *(each.targets for each in frontend.balances()))
            self._allowed[vip] = {(each.address, each.port, each.hop) for each in targets}
        return (flow.address, flow.port, flow.hop) not in self._allowed[vip]
