"""Which tracked flows must go after the rules have changed. No I/O."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from edgeproxy.dataplane.model import ANY_LOCAL, DnsListener, Door, Frontend, Verdict


class Flow(NamedTuple):
    door: Door  # What the client asked for.
    address: str  # Where the flow really goes.
    port: int
    hop: int
    replied: bool


class Sweep(NamedTuple):
    doors: Mapping[Door, Frontend | None]  # Those to check, and what each leads to now.
    local_addresses: Collection[str]
    listeners: Collection[DnsListener] = ()  # Those whose flows are tracked.
    rearranged: Collection[Door] = ()  # Their doors at which some client should now go elsewhere.

    def is_stale(self, flow: Flow) -> bool:
        door = flow.door
        if door not in self.doors and door.address in self.local_addresses:
            door = door._replace(address=ANY_LOCAL)
        if door not in self.doors or (door.protocol != "udp" and flow.replied):
            return False  # An established connection is never cut.
        if door.protocol == "udp" and door in self.rearranged:
            return True  # A flow does not say which link it came by, so all start anew.
        if any((each.door, door.address, each.filtered_port) == flow[:3] for each in self.listeners):
            return False
        frontend = self.doors[door]
        if (flow.address, flow.port) == (flow.door.address, flow.door.port):
            # It began before the rules did, and would pass them by for as long as it lives.
            return frontend is not None and frontend.action is not Verdict.IGNORE
        if frontend is None or frontend.action is Verdict.IGNORE:
            return door.protocol == "udp"
        allowed = frontend.lingering + tuple(
            target for each in frontend.balances() for target in each.targets
        )
        return not any(
            (each.address, each.port, each.hop) == (flow.address, flow.port, flow.hop) for each in allowed
        )
