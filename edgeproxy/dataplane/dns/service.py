"""Works out the DNS rules from the server's listeners, and keeps checking that pods get through to them.

The rule loop calls `rules`, and writes them between `before_rules` and `after_rules`. `run` checks each link
to pods, and asks for a new write when the outcome changes whose queries are taken (see takeover.py).
"""

import asyncio
import errno
import time
from collections.abc import Callable, Collection, Mapping

from edgeproxy.cluster.records import FAMILIES, family_of
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.dns import arp, link
from edgeproxy.dataplane.dns.takeover import RECHECK_SECONDS, Takeover
from edgeproxy.dataplane.frontends import NodeSetup
from edgeproxy.dataplane.iptables.tools import legacy_tables
from edgeproxy.dataplane.model import DnsListener, DnsRules, Vip
from edgeproxy.dataplane.nftables import requests
from edgeproxy.dataplane.pod_path.checks import WAITS, PathChecker, is_from_another_server
from edgeproxy.dataplane.pod_path.entrances import Entrance, Path, entrances
from edgeproxy.dataplane.pod_path.trial import BlockedDns
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread
from edgeproxy.scope.choice import is_usable
from edgeproxy.scope.dns_addresses import DNS_PORT, KUBE_DNS

_SUBJECT = "DNS for pods"
_LINK_IS_AWAY = (errno.ENODEV, errno.ENXIO, errno.ENETDOWN)


class DnsPath:
    def __init__(
        self,
        context: Context,
        host: HostMonitor,
        setup: Callable[[], NodeSetup],
        checker: PathChecker,
        on_change: Callable[[], None],
    ) -> None:
        self.failure = ""  # Why paths cannot be checked.
        self.rewrites_ports = False  # Whether the back end can change a port without tracking the flow.
        self.on_other_server: Callable[[], None] = lambda: None  # Another DNS server answered our check.
        self.observers: list[Callable[[], None]] = []  # Called when `open_paths` may have changed.
        self._context, self._host, self._setup = context, host, setup
        self._checker, self._on_change = checker, on_change
        self._wakeup = Wakeup()
        self._reset()

    def _reset(self) -> None:
        self._takeover = Takeover()
        self._ports: dict[Vip, int] | None = None if self._context.config.dns.enabled else {}
        self._inherited = False  # Whether paths have been checked under the last agent's rules.
        self._settled = False
        self._told: tuple[object, ...] = ()  # What the observers last heard of.
        self._written: DnsRules | None = None
        self._hidden: arp.Hidden | None = None
        self._seen: tuple[object, ...] = ()  # The inputs from which `_outside` and `_entrances` were made.
        self._outside: tuple[str, ...] = ()
        self._entrances: list[Entrance] = []

    def set_listeners(self, ports: Mapping[tuple[str, str], int]) -> None:
        """The ports on which the server listens, by address and protocol."""
        vips = {Vip(family_of(name[0]), *name, DNS_PORT): port for name, port in ports.items()}
        if vips != self._ports:
            self._ports = vips
            self._wakeup()
            self._on_change()

    @property
    def settled(self) -> bool:
        """Whether the kernel has had the rules that the first checks called for. It stays so."""
        if not self._settled and self._written is not None:
            self._settled = self._takeover.settled and self._written == self.rules()
        return self._settled

    def entrances(self) -> list[Entrance]:
        facts, setup = self._host.facts, self._setup()
        if (seen := (facts, setup.own_addresses, setup.pod_cidrs)) != self._seen:
            self._seen, self._outside = seen, facts.outside_links(setup.own_addresses, setup.pod_cidrs)
            self._entrances = entrances(facts, self._outside, setup.pod_cidrs)
        return self._entrances

    def open_paths(self) -> list[tuple[Entrance, str]]:
        """Where a check has shown that pods get our answer over UDP: their link, and the DNS address."""
        current = set(self.entrances())
        paths = self._takeover.open_paths()
        return [(each, vip.address) for each, vip in paths if vip.protocol == "udp" and each in current]

    def rules(self) -> DnsRules | None:
        """None until the listeners and the links are known. The predecessor's rules stay meanwhile."""
        if self._ports is None or not self._host.known:
            return None
        if not self._ports:
            return DnsRules()
        if not self._inherited:
            self._wakeup()
            return None
        self.entrances()  # It brings `_entrances` and `_outside` up to date.
        config = self._context.config.dns
        listeners = []
        for vip, port in sorted(self._ports.items()):
            links = self._takeover.links_for(vip) if self._has_kube_dns_pods(vip) else None
            rewritten = port != DNS_PORT and self.rewrites_ports
            tracked = config.conntrack or (port != DNS_PORT and not rewritten)
            for_node = links != () or not any(each.family == vip.family for each in self._entrances)
            listeners.append(DnsListener(vip, port, tracked, rewritten, links, for_node))
        return DnsRules(tuple(listeners), self._outside)

    async def before_rules(self, rules: DnsRules) -> bool:
        """An address comes before the rules that lead to it. Return whether it could be added."""
        if rules.listeners:
            await self._hide_from_arp(rules)
        return await self._hold_addresses(rules, remove_others=False)

    async def after_rules(self, rules: DnsRules) -> bool:
        """For when the kernel has these rules. An address goes after the rules that led to it."""
        if not self._written or _ports_of(rules) != _ports_of(self._written):
            self._takeover.check_again()
        self._written = rules
        self._takeover.follow(self.entrances(), _ports_of(rules))
        self._wakeup()
        self._tell_observers()
        held = await self._hold_addresses(rules, remove_others=True)
        await self._hide_from_arp(rules)
        return held

    def distrust(self) -> None:
        self._hidden = None

    async def run(self) -> None:
        try:
            while not (self._ports and self._host.known):
                await self._wakeup.wait()
            await self._inherit(self._ports)
            while True:
                due = self._takeover.next_check() if self._written else None
                if due is None or due > time.monotonic():
                    await self._wakeup.wait(due and due - time.monotonic())
                    continue
                self._takeover.skip_routine(time.monotonic(), _firewall_version())
                if paths := self._takeover.due(time.monotonic()):
                    await self._check(paths)
        finally:
            self._reset()

    async def blocked(self) -> tuple[BlockedDns, ...]:
        """Check again first: whoever asks may just have changed the firewall."""
        if not self._written:
            return ()
        self._takeover.check_again()
        if not await self._check(self._takeover.due(time.monotonic())):
            await asyncio.sleep(RECHECK_SECONDS)
            await self._check(self._takeover.due(time.monotonic()))
        self._wakeup()  # For the links that have not had their turn.
        ports = {each.vip: each.filtered_port for each in self._written.listeners} if self._written else {}
        return tuple(
            BlockedDns(entrance.link, vip.address, vip.protocol, ports.get(vip, DNS_PORT))
            for entrance, vip in sorted(self._takeover.blocked())
        )

    async def _inherit(self, vips: Collection[Vip]) -> None:
        """Check paths under the last agent's rules, so that our first rules take the same queries."""
        held = link.held_addresses(self._host.facts)
        self._takeover.follow(self.entrances(), [each for each in vips if each.address in held])
        paths = [path for path in self._takeover.due(0) if path[1].address not in self._configured]
        await self._check(paths, brief=True)
        self._inherited = True
        self._on_change()

    async def _check(self, paths: list[Path], brief: bool = False) -> bool:
        """Return whether all passed. A path that cannot be tried counts as passed."""
        failure = ""
        try:
            replies = await self._checker.dns(paths, WAITS[:2] if brief else WAITS)
        except OSError as error:
            if error.errno in _LINK_IS_AWAY:  # It is being put back.
                await asyncio.sleep(RECHECK_SECONDS)
                return False
            replies, failure = {}, error.strerror or str(error)
        if paths:
            self.failure = failure
            message = f"cannot check their path ({failure}), so a firewall may drop their queries unnoticed"
            self._context.problems.set("DnsPathUnchecked", _SUBJECT, failure and message)
        if not brief and any(reply and is_from_another_server(reply) for reply in replies.values()):
            self.on_other_server()
        passed = {path: replies.get(path, True) is not None for path in paths}
        before = self.rules()
        self._takeover.record(passed, time.monotonic())
        self._report()
        self._tell_observers()
        if self.rules() != before:
            self._on_change()
        return all(passed.values())

    def _tell_observers(self) -> None:
        if (seen := (self.settled, self._takeover.open_paths())) != self._told:
            self._told = seen
            for observer in self.observers:
                observer()

    def _report(self) -> None:
        message = None
        if blocked := self._takeover.blocked():
            addresses = ", ".join(sorted({vip.address for _, vip in blocked}))
            message = f"this node's firewall keeps pods from the agent at {addresses}"
            if any(self._has_kube_dns_pods(vip) for _, vip in blocked):
                message += ", so kube-dns is left to its own pods"
            message += "; `edgeproxy doctor` prints the rule to add"
        self._context.problems.set("DnsBlocked", _SUBJECT, message)

    @property
    def _configured(self) -> tuple[str, ...]:
        return self._context.config.dns.addresses

    def _has_kube_dns_pods(self, vip: Vip) -> bool:
        """Whether a query that we do not take can reach a pod of kube-dns. If not, we take them all."""
        slices = self._context.store.slices_of(KUBE_DNS) if vip.address not in self._configured else ()
        return any(
            is_usable(endpoint) and family_of(endpoint.address) == vip.family
            for owner in slices
            for endpoint in owner.endpoints
        )

    async def _hide_from_arp(self, rules: DnsRules) -> None:
        addresses = tuple(each for each in rules.addresses(4) if each not in self._configured)
        hidden = arp.to_hide(addresses, rules.outside_links, self._host.facts, self._setup().own_addresses)
        if hidden != self._hidden:
            self._hidden, failure = hidden, None
            try:
                await in_thread(arp.write, hidden)
            except BackendError as error:
                failure = f"this node answers ARP for it on the LAN, since ARP cannot be filtered ({error})"
            self._context.problems.set("ArpUnfiltered", "kube-dns's ClusterIP", failure)

    async def _hold_addresses(self, rules: DnsRules, remove_others: bool) -> bool:
        failure, addresses = None, rules.addresses(4) + rules.addresses(6)
        try:
            await (link.remove_others if remove_others else link.add)(addresses, self._host.facts)
        except OSError as error:
            failure = f"cannot put {', '.join(addresses)} on this node: {error.strerror}"
        if failure or not remove_others:
            self._context.problems.set("AddressFailed", "DNS addresses", failure)
        return failure is None


def _firewall_version() -> int | None:
    """nftables counts its changes. Legacy iptables does not."""
    try:
        return None if any(map(legacy_tables, FAMILIES)) else requests.generation()
    except BackendError:
        return None


def _ports_of(rules: DnsRules) -> dict[Vip, int]:
    return {each.vip: each.port for each in rules.listeners}
