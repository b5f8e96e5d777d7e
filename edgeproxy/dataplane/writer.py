"""Keeps one IP family's rules in the kernel.

Theory of operation. A writer knows which frontends are wanted, and either *trusts* that the kernel holds what
it last wrote, or does not.

    update     While it trusts the kernel, it writes only what has changed.
    rewrite    Otherwise it writes a whole new generation of rules in place of whatever is there, and then
               trusts the kernel. An update that is refused becomes a rewrite. That should never happen, so it
               is logged and counted.
    distrust   Trust ends when the agent begins to lead, when someone else changes the rules, when the pod
               ranges change, and when a write fails or is interrupted.
    skip       If a rewrite is refused, trials find the Services that are to blame, and the rest are written.
               A skipped Service is tried again when it changes, and with every rewrite.
    retire     IPv6's rules are removed while nothing uses them, so that they cost its packets nothing.

It keeps no time: `Sync` decides when to write, to retry and to look for drift.
"""

import logging
from collections.abc import Mapping, Sequence

from msgspec import structs

from edgeproxy.cluster.records import Family, Key, family_of
from edgeproxy.dataplane.backend import Backend, BackendError
from edgeproxy.dataplane.model import Change, Frontend, HostRules, Vip

log = logging.getLogger(__name__)


class Writer:
    def __init__(self, family: Family, backend: Backend) -> None:
        self.family, self.backend = family, backend
        self.skipped: dict[Key, str] = {}  # Services that the kernel refuses, with its words.
        self.refused_updates = 0
        self.retired = False
        self._wanted: dict[Vip, Frontend] = {}
        self._unwritten: dict[Vip, Frontend | None] = {}  # What the kernel still holds at changed VIPs.
        self._unswept: set[Vip] = set()
        self._written_pod_cidrs: Sequence[str] | None = None  # None: the kernel is not trusted.
        self._written_host_rules: HostRules | None = None

    @property
    def trusted(self) -> bool:
        return self._written_pod_cidrs is not None

    def distrust(self) -> None:
        self._written_pod_cidrs = self._written_host_rules = None
        self.retired = False

    def take_unswept(self) -> set[Vip]:
        """The VIPs at which writes since the last call may have made flows stale."""
        unswept, self._unswept = self._unswept, set()
        return unswept

    def want(self, frontends: Mapping[Vip, Frontend | None]) -> None:
        for vip, new in frontends.items():
            old = self._wanted.pop(vip, None)
            if new is not None:
                self._wanted[vip] = new
            if old != new:
                self._unwritten.setdefault(vip, old)
                if self.skipped and any(each and each.service in self.skipped for each in (old, new)):
                    self._written_pod_cidrs = None  # The change may have mended it.

    def write(
        self, rules: HostRules | None, pod_cidrs: Sequence[str] | None, rules_first: bool = False
    ) -> bool:
        """Return whether any frontend was written. It blocks. After a BackendError, call it again.

        Without `rules`, the node's own rules stay as they are. Without `pod_cidrs`, the frontends do.
        """
        if not (self.family == 4 or self._wanted or (rules and _uses(rules, self.family))):
            if rules and pod_cidrs is not None and not self.retired:
                self._retire()
            return False
        self.retired = False
        if rules and (early := rules if rules_first else self._with_new_hops(rules)):
            try:
                self._write_host_rules(early)
            except BackendError:  # The write below will tell, once the frontends are served.
                if early.hops and early.hops.far:
                    raise  # Without these rules, a flow would leave its hop and go unencrypted.
        wrote = pod_cidrs is not None and self._write_frontends(
            [cidr for cidr in pod_cidrs if family_of(cidr) == self.family]
        )
        if rules:
            self._write_host_rules(rules)
        return wrote

    def _retire(self) -> None:
        self.distrust()
        self.backend.remove()
        self._unswept.update(self._unwritten)
        self._unwritten, self.skipped, self.retired = {}, {}, True

    def _with_new_hops(self, rules: HostRules) -> HostRules | None:
        """A new hop gets its rules before any frontend sends a flow there."""
        written = self._written_host_rules
        known = written.hops.ids if written and written.hops else ()
        if rules.hops and not set(rules.hops.ids).issubset(known):
            return structs.replace(written or rules, hops=rules.hops)
        return None

    def _write_host_rules(self, rules: HostRules) -> None:
        if rules != self._written_host_rules:
            self._written_host_rules = None
            self.backend.write_host_rules(rules)
            self._written_host_rules = rules

    def _write_frontends(self, pod_cidrs: Sequence[str]) -> bool:
        in_place, self._written_pod_cidrs = self._written_pod_cidrs == pod_cidrs, None
        changes = [
            (old, new) for vip, old in self._unwritten.items() if old != (new := self._wanted.get(vip))
        ]
        if not (in_place and self._update(changes)):
            self._rewrite(pod_cidrs)
        self._written_pod_cidrs = pod_cidrs
        # A TCP flow is stale only if it began before its VIP had rules.
        self._unswept.update(vip for vip, old in self._unwritten.items() if not old or vip.protocol == "udp")
        self._unwritten = {}
        return bool(changes) or not in_place

    def _update(self, changes: list[Change]) -> bool:
        try:
            if changes:
                self.backend.update(changes)
        except BackendError as error:
            log.warning(
                "an update of our IPv%d rules was refused; writing them all anew: %s", self.family, error
            )
            self.refused_updates += 1
            return False
        return True

    def _rewrite(self, pod_cidrs: Sequence[str]) -> None:
        self.skipped = {}
        self._written_host_rules = None  # They must end up ahead of the Services' rules.
        try:
            before = self.backend.rewrite(self._wanted.values(), pod_cidrs)
        except BackendError:
            self.backend.try_out(())  # If even that fails, no Service is to blame.
            by_service: dict[Key, list[Frontend]] = {}
            for frontend in self._wanted.values():
                by_service.setdefault(frontend.service, []).append(frontend)
            self._find_refused(list(by_service.values()))
            accepted = [each for each in self._wanted.values() if each.service not in self.skipped]
            before = self.backend.rewrite(accepted, pod_cidrs)
        # While the rules were missing, any VIP may have let a flow pass untranslated.
        self._unswept |= before | self._wanted.keys()

    def _find_refused(self, services: list[list[Frontend]]) -> None:
        """Bisect the Services, and put each one that the kernel refuses in `skipped`."""
        try:
            self.backend.try_out([frontend for frontends in services for frontend in frontends])
        except BackendError as error:
            if len(services) <= 1:
                self.skipped |= {frontends[0].service: str(error) for frontends in services}
            else:
                self._find_refused(services[: len(services) // 2])
                self._find_refused(services[len(services) // 2 :])


def _uses(rules: HostRules, family: Family) -> bool:
    """Whether the node's own rules need this family. Hops need IPv6 only if no peer has IPv4.

    WireGuard's peers can send in either family, so both need the rules that limit them.
    """
    if rules.hops and rules.hops.far:
        return True
    peer_families = set(map(family_of, rules.hops.peers if rules.hops else ()))
    return bool(rules.dns.of_family(family)) or peer_families == {family}
