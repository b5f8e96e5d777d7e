"""Keeps one family's rules in the kernel: by small updates, and from scratch when in doubt."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import structs

from edgeproxy.cluster.records import Key
from edgeproxy.dataplane.backend import Backend, BackendError
from edgeproxy.dataplane.model import Change, Frontend, HostRules, Vip


class Writer:
    """Every call blocks. After a BackendError, call again: the retry starts from the kernel's real state."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.skipped: dict[Key, str] = {}  # Services that the kernel refuses, with its words.
        self.unswept: set[Vip] = set()  # Claims whose flows may be stale.
        self._wanted: dict[Vip, Frontend] = {}
        self._unwritten: dict[Vip, Frontend | None] = {}  # What the kernel still holds at changed VIPs.
        self._written_pod_cidrs: Sequence[str] | None = None  # None: the kernel's state is unknown.
        self._written_host_rules: HostRules | None = None

    @property
    def trusted(self) -> bool:
        return self._written_pod_cidrs is not None

    @property
    def has_frontends(self) -> bool:
        return bool(self._wanted)

    def distrust(self) -> None:
        self._written_pod_cidrs = self._written_host_rules = None

    def retire(self) -> None:
        """For a family that nothing uses: it should cost its packets nothing."""
        self.distrust()
        self.backend.remove()
        self.unswept.update(self._unwritten)
        self._unwritten = {}

    def want(self, frontends: Mapping[Vip, Frontend | None]) -> None:
        for vip, new in frontends.items():
            old = self._wanted.pop(vip, None)
            if new is not None:
                self._wanted[vip] = new
            if old != new:
                self._unwritten.setdefault(vip, old)
                if self.skipped and any(each and each.service in self.skipped for each in (old, new)):
                    self._written_pod_cidrs = None  # The change may have mended it.

    def write_host_rules(self, rules: HostRules) -> None:
        if rules != self._written_host_rules:
            self._written_host_rules = None
            self.backend.write_host_rules(rules)
            self._written_host_rules = rules

    def write_new_hops(self, rules: HostRules) -> None:
        """Call it ahead of the frontends, so that no flow is sent to a hop that has no rules yet."""
        written = self._written_host_rules
        known = written.hops.ids if written and written.hops else ()
        if rules.hops and not set(rules.hops.ids).issubset(known):
            with suppress(BackendError):  # `write_host_rules` will tell, once the frontends are served.
                self.write_host_rules(structs.replace(written or rules, hops=rules.hops))

    def write_frontends(self, pod_cidrs: Sequence[str]) -> bool:
        """Return whether there was anything to write."""
        in_place, self._written_pod_cidrs = self._written_pod_cidrs == pod_cidrs, None
        changes = [
            (old, new) for vip, old in self._unwritten.items() if old != (new := self._wanted.get(vip))
        ]
        if not (in_place and self._update(changes)):
            self._rewrite(pod_cidrs)
        self._written_pod_cidrs = pod_cidrs
        self.unswept.update(vip for vip, old in self._unwritten.items() if not old or vip.protocol == "udp")
        self._unwritten = {}
        return bool(changes) or not in_place

    def _update(self, changes: list[Change]) -> bool:
        try:
            if changes:
                self.backend.update(changes)
        except BackendError:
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
            accepted = [
                frontend for frontend in self._wanted.values() if frontend.service not in self.skipped
            ]
            before = self.backend.rewrite(accepted, pod_cidrs)
        # While the rules were missing, any VIP may have let a flow pass untranslated.
        self.unswept |= before | self._wanted.keys()

    def _find_refused(self, services: list[list[Frontend]]) -> None:
        """Halve until each refusal has one Service to blame."""
        try:
            self.backend.try_out([frontend for frontends in services for frontend in frontends])
        except BackendError as error:
            if len(services) <= 1:
                self.skipped |= {frontends[0].service: str(error) for frontends in services}
            else:
                self._find_refused(services[: len(services) // 2])
                self._find_refused(services[len(services) // 2 :])
