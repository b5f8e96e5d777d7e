"""Applies the iptables chains to the kernel."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from edgeproxy.cluster.records import Family, socket_family
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.iptables import hooks, host_rules, tools, tree
from edgeproxy.dataplane.iptables.chains import HOST_PREFIX, PREFIX, Chains
from edgeproxy.dataplane.iptables.hooks import Hook, Table
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import Change, Frontend, HostRules, Vip
from edgeproxy.dataplane.nftables import requests
from edgeproxy.runtime.tasks import check_cancelled

_NAT_HOOKS = [
    Hook("PREROUTING", tree.SERVICES),
    Hook("OUTPUT", tree.SERVICES),
    Hook("POSTROUTING", tree.POSTROUTING),
]
_UDP_VIP = re.compile(rf"(?:-d ([^/]+)/\d+ )?-p udp -m udp --dport (\d+) .*-j {PREFIX}F-")
_CHANGING_TEXT = re.compile(r"^#.*|\[\d+:\d+\]$", re.MULTILINE)  # Dates and packet counters.
_TRIAL_PREFIX = f"{PREFIX[:-1]}_"  # As long as PREFIX, since names are at their limit.
_CHECK_EVERY = 100  # Frontends or chains. A check for cancellation is a system call.

_T = TypeVar("_T")


class IptablesBackend:
    drift_check_seconds = 5.0
    drift_check_blocks = True

    def __init__(self, family: Family, flavour: str, marks: Marks) -> None:
        self._family, self._marks = family, marks
        self._tools = tools.Tools(family, flavour)
        self._tree: tree.Tree | None = None
        self._host_tables: Mapping[str, Table] = {}
        self._last_seen: object = None  # What the kernel looked like when it was last found right.

    def rewrite(self, frontends: Collection[Frontend], pod_cidrs: Sequence[str]) -> set[Vip]:
        self._tree, fresh = None, tree.Tree(self._family, pod_cidrs, self._marks)
        fresh.apply(_interruptibly((None, frontend) for frontend in frontends))
        saved = hooks.parse(self._tools.save())
        ours = {name: chain for name, chain in saved.get("nat", {}).items() if name.startswith(PREFIX)}
        vips = {
            Vip(self._family, found[1] or "", "udp", int(found[2]))
            for chain in ours.values()
            for found in map(_UDP_VIP.match, chain)
            if found
        }
        for chain in ours.values():
            chain.clear()  # Only their names matter now, and the script needs the memory.
        self._replace(_service_tables(fresh, self._marks), saved, host=False)
        self._tree = fresh
        return vips

    def update(self, changes: Sequence[Change]) -> None:
        live, self._tree = self._tree, None
        assert live is not None
        if script := hooks.script("nat", *live.apply(_interruptibly(changes))):
            self._tools.restore(script)
            # If ours is the only transaction since the last check, the next need not read all the rules.
            if not self._tools.legacy and self._last_seen == (now := requests.generation()) - 1:
                self._last_seen = now
        self._tree = live

    def write_host_rules(self, rules: HostRules) -> None:
        self._host_tables, wanted = {}, host_rules.tables(self._family, rules, self._marks)
        self._replace(wanted, hooks.parse(self._tools.save()), host=True)
        self._host_tables = wanted

    def rewrites_ports(self) -> bool:
        return False

    def try_out(self, frontends: Collection[Frontend]) -> None:
        """`iptables-restore --test` stops short of the kernel, so this writes chains that nothing calls."""
        trial = tree.Tree(self._family, (), self._marks)
        trial.apply(_interruptibly((None, frontend) for frontend in frontends))
        chains = trial.all_chains()
        self._tools.restore(hooks.script("nat", chains).replace(PREFIX, _TRIAL_PREFIX))
        with suppress(BackendError):  # Those of an interrupted trial may call them. A rewrite removes all.
            self._tools.restore(hooks.script("nat", {}, chains).replace(PREFIX, _TRIAL_PREFIX))

    def holds(self, frontends: Collection[Frontend]) -> bool:
        if self._tree is None:
            return False
        chains = {
            name: rules for frontend in frontends for name, rules in self._tree.chains_of(frontend).items()
        }
        try:
            return not self._difference({"nat": Table(chains, _NAT_HOOKS)}, hooks.parse(self._tools.save()))
        except BackendError:
            return False

    def drifted(self) -> str:
        """iptables has no change events, so this compares, and skips as much of that as it can."""
        try:
            saved = self._tools.save() if self._tools.legacy else ""
            seen = hash(_CHANGING_TEXT.sub("", saved)) if self._tools.legacy else requests.generation()
            if seen == self._last_seen:
                return ""
            tables = hooks.parse(saved or self._tools.save())
        except BackendError:
            return ""  # Another program may hold the lock. The next check will tell.
        services = _service_tables(self._tree, self._marks) if self._tree else {}
        drift = self._difference(services, tables) or self._difference(self._host_tables, tables)
        self._last_seen = None if drift else seen
        return drift

    def remove(self) -> list[str]:
        self._tree, self._host_tables, saved = None, {}, {}
        with suppress(BackendError):  # The kernel lacks this flavour, so it has no rules of it either.
            if self._tools.legacy or self._has_nft_chains():  # Most often that spares running a program.
                saved = hooks.parse(self._tools.save())
        removed = []
        for name, chains in saved.items():
            if ours := [chain for chain in chains if chain.startswith((PREFIX, _TRIAL_PREFIX))]:
                self._tools.restore(hooks.replace_script(name, Table({}, []), chains, ours))
                removed.append(f"{len(ours)} chains of {self._tools.name}'s table {name}")
        return removed

    def _has_nft_chains(self) -> bool:
        domain = socket_family(self._family)
        names = (requests.chain_names(domain, table) for table in ("raw", "mangle", "nat", "filter"))
        return any(name.startswith((PREFIX, _TRIAL_PREFIX)) for each in names for name in each)

    def _difference(self, wanted: Mapping[str, Table], saved: dict[str, Chains]) -> str:
        ours = f"our IPv{self._family} rules"
        for name, table in wanted.items():
            present = saved.get(name, {})
            for chain, rules in _interruptibly(table.chains.items()):
                if not hooks.same_rules(rules, present.get(chain)):
                    return f"someone else changed {ours}, in {name} {chain}"
            for hook in table.hooks:
                if f"-j {hook.chain}" not in present.get(hook.built_in, ()):
                    return f"someone else changed {ours}, in {name} {hook.built_in}"
                if not hooks.is_hooked(hook, present):
                    place = "behind" if hook.last else "ahead of"
                    return f"another program's rule in {name} {hook.built_in} has come {place} {ours}"
        return ""

    def _replace(self, wanted: Mapping[str, Table], saved: dict[str, Chains], host: bool) -> None:
        """Replace either the host's chains or the Services'."""
        script = ""
        for name in {**wanted, **saved}:
            chains = saved.get(name, {})
            ours = (each for each in chains if each.startswith((PREFIX, _TRIAL_PREFIX)))
            owned = [each for each in ours if each.startswith(HOST_PREFIX) == host]
            script += hooks.replace_script(name, wanted.get(name, Table({}, [])), chains, owned)
        if script:
            self._tools.restore(script)


def _interruptibly(items: Iterable[_T]) -> Iterator[_T]:
    """Working out or comparing the chains of thousands of Services takes seconds."""
    for count, item in enumerate(items):
        if count % _CHECK_EVERY == 0:
            check_cancelled()
        yield item


def _service_tables(chains: tree.Tree, marks: Marks) -> dict[str, Table]:
    # The filter table comes first, so that no packet is marked before the mark means anything.
    return {"filter": host_rules.services_filter(marks), "nat": Table(chains.all_chains(), _NAT_HOOKS)}
