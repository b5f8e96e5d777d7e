"""What a back end must do. One instance serves one IP family, and its calls block."""

from collections.abc import Collection, Sequence
from typing import Protocol

from edgeproxy.dataplane.model import Change, Frontend, HostRules, Vip


class BackendError(Exception):
    """The kernel or its tool refused. What the back end believes of the kernel no longer holds."""


class Backend(Protocol):
    drift_check_seconds: float
    drift_check_blocks: bool  # If not, it gets no thread, which would cost an idle agent more than the check.

    def rewrite(self, frontends: Collection[Frontend], pod_cidrs: Sequence[str]) -> set[Vip]:
        """Make the kernel hold just these, whatever it holds now, with no gap. Return the old UDP VIPs."""

    def update(self, changes: Sequence[Change]) -> None:
        """Apply changes to what was last written. Each VIP changes atomically."""

    def write_host_rules(self, rules: HostRules) -> None:
        """These are apart from the frontends, since DNS starts before there is any cluster state."""

    def rewrites_ports(self) -> bool:
        """Whether a rule can change a packet's port without tracking its flow."""

    def try_out(self, frontends: Collection[Frontend]) -> None:
        """Raise if the kernel would refuse these. No packet is affected."""

    def holds(self, frontends: Collection[Frontend]) -> bool:
        """Ask the kernel whether it holds these as written."""

    def drifted(self) -> str:
        """What another program has done to our rules, as a clause for the log, or "" if nothing."""

    def remove(self) -> list[str]:
        """Remove all of our rules, and say what was there."""
