"""All Service chains of the nat table, and which of them a change touches. No I/O.

iptables can only walk a list. So VIPs hang in a tree, two levels of sixteen branches by the low bits of the
address, or by ranges of a NodePort: at 5,000 Services a packet meets some 40 rules.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from ipaddress import IPv4Address, IPv6Address
from operator import attrgetter
from typing import TypeAlias

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.iptables import chains
from edgeproxy.dataplane.iptables.chains import PREFIX, Chains
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import FAR_LINK, HOP_LINK, Balance, Change, Frontend, Target, Vip
from edgeproxy.dataplane.slots import BLOCK, blocks, difference, is_large, reassign

SERVICES, POSTROUTING = f"{PREFIX}SERVICES", f"{PREFIX}POSTROUTING"
_ADDRESSES, _NODE_PORTS, _HAIRPINS = f"{PREFIX}ADDR", f"{PREFIX}PORT", f"{PREFIX}HAIRPIN"
_ROOTS = (_ADDRESSES, _NODE_PORTS, _HAIRPINS)
_PLACE = attrgetter("service", "is_cluster_ip", "is_gateway")  # With the VIP, all that its paths depend on.

_Path: TypeAlias = list[tuple[str, str]]  # From a root to a leaf: each chain, and its rule on the way.


class Tree:
    def __init__(self, family: Family, pod_cidrs: Sequence[str], marks: Marks) -> None:
        self._family, self._marks = family, marks
        self._pod_cidrs = pod_cidrs
        self._frontend_chains: Chains = {}
        # Each branch's rules, with how many frontends or targets need each.
        self._branches: dict[str, Counter[str]] = {root: Counter() for root in _ROOTS}
        self._slots: dict[tuple[Vip, bool], list[Target]] = {}  # Of large frontends, by VIP and `outside`.

    def all_chains(self) -> Chains:
        loopback = "::1/128" if self._family == 6 else "127.0.0.0/8"
        fixed = {
            SERVICES: [f"-j {_ADDRESSES}", f"! -d {loopback} -m addrtype --dst-type LOCAL -j {_NODE_PORTS}"],
            POSTROUTING: [
                "-m conntrack ! --ctstate DNAT -j RETURN",  # The bit may be part of another program's mark.
                f"-o {HOP_LINK} -j RETURN",  # A hop has a source address of its own.
                f"-o {FAR_LINK} -j RETURN",
                f"-j {_HAIRPINS}",
                f"-m mark ! --mark {chains.masquerade_bit(self._marks)} -j RETURN",
                # Left on, the bit would get a tunnel's outer packet masqueraded too.
                f"-j MARK --set-xmark 0x0/{self._marks.masquerade:#x}",
                "-j MASQUERADE --random-fully",
            ],
        }
        branches = {name: self._branch(name) for name in self._branches}
        return chains.shared_chains(self._pod_cidrs, self._marks) | fixed | branches | self._frontend_chains

    def chains_of(self, frontend: Frontend) -> Chains:
        """A frontend's own chains, and the branches that lead to them."""
        hairpins = self._hairpins(each for balance in frontend.balances() for each in balance.targets)
        branches = {name for path in self._paths(frontend) + hairpins for name, _ in path}
        found = {name: self._branch(name) for name in branches}
        for outside in (False, True):
            if is_large(targets := _targets(frontend, outside)):
                slots = self._slots.get((frontend.vip, outside), ())
                written = slots if set(slots) == set(targets) else targets
                found |= self._blocks(frontend, outside, written, range(len(blocks(len(targets)))))
        return found | chains.frontend_chains(frontend, self._pod_cidrs, self._marks)

    def apply(self, changes: Iterable[Change]) -> tuple[Chains, list[str]]:
        """Return the chains to write, and those to delete."""
        written: Chains = {}
        deleted: list[str] = []
        touched: set[str] = set()
        for old, new in changes:
            before, after = (
                chains.frontend_chains(each, self._pod_cidrs, self._marks) if each else {}
                for each in (old, new)
            )
            stays = old and new and _PLACE(old) == _PLACE(new)
            gone, added = (self._paths(each) if each and not stays else [] for each in (old, new))
            for outside in (False, True):
                went, came = difference(_targets(old, outside), _targets(new, outside))
                gone += self._hairpins(went)
                added += self._hairpins(came)
                if is_large(_targets(old, outside)) or is_large(_targets(new, outside)):
                    old_blocks, new_blocks = self._changed_blocks(old, new, outside, went, came)
                    before |= old_blocks
                    after |= new_blocks
            for name in before.keys() - after.keys():
                deleted.append(name)
                del self._frontend_chains[name]
            written |= {
                name: rules for name, rules in after.items() if self._frontend_chains.get(name) != rules
            }
            self._frontend_chains |= after
            for step, paths in ((1, added), (-1, gone)):
                touched.update(name for path in paths for name, rule in path if self._count(name, rule, step))
        for name in touched:
            if self._branches[name] or name in _ROOTS:
                written[name] = self._branch(name)
            else:
                deleted.append(name)
                del self._branches[name]
        return written, deleted

    def _changed_blocks(
        self,
        old: Frontend | None,
        new: Frontend | None,
        outside: bool,
        went: list[Target],
        came: list[Target],
    ) -> tuple[Chains, Chains]:
        """The chains of the blocks that a change touches, before it and after."""
        before = self._slots.pop((old.vip, outside), []) if old else []
        after = list(targets) if is_large(targets := _targets(new, outside)) else []
        changed: Iterable[int] = range(max(len(before), len(after)))
        if old and new and before and after and _block_inputs(old, outside) == _block_inputs(new, outside):
            after = before.copy()
            changed = [*reassign(after, went, came), *range(len(after), len(before))]
        if new and after:
            self._slots[new.vip, outside] = after
        indexes = {slot // BLOCK for slot in changed}
        return self._blocks(old, outside, before, indexes), self._blocks(new, outside, after, indexes)

    def _blocks(
        self, frontend: Frontend | None, outside: bool, slots: Sequence[Target], indexes: Iterable[int]
    ) -> Chains:
        found: Chains = {}
        if frontend:
            for index in indexes:
                found |= chains.block_chains(frontend, outside, slots, index, self._marks)
        return found

    def _count(self, chain: str, rule: str, step: int) -> bool:
        """Return whether the rule came or went."""
        users = self._branches.setdefault(chain, Counter())
        users[rule] += step
        if not users[rule]:
            del users[rule]
            return True
        return step == 1 and users[rule] == 1

    def _branch(self, name: str) -> list[str]:
        return sorted(self._branches.get(name, ()), key=lambda rule: (rule.endswith(chains.REFUSE), rule))

    def _paths(self, frontend: Frontend) -> list[_Path]:
        vip, entry = frontend.vip, chains.entry_rule(frontend)
        if not vip.address:
            paths = [_by_port(vip, entry)]
        else:
            paths = [self._by_address(_ADDRESSES, vip.address, entry)]
        if frontend.is_cluster_ip:
            paths.append(self._by_address(_ADDRESSES, vip.address, f"-d {vip.address} -j {chains.REFUSE}"))
        if frontend.is_gateway:  # As a branch is sorted, this comes ahead of its ports.
            paths.append([(_NODE_PORTS, f"-d {vip.address} -j RETURN")])
        return paths

    def _hairpins(self, targets: Iterable[Target]) -> list[_Path]:
        mark = chains.mark_for_masquerade(self._marks)
        own = [each.address for each in targets if each.local]
        return [self._by_address(_HAIRPINS, each, f"-s {each} -d {each} {mark}") for each in own]

    def _by_address(self, root: str, address: str, rule: str) -> _Path:
        low = IPv6Address(address).packed[-1] if self._family == 6 else int(address.rpartition(".")[2])
        path, leaf = _path_to_leaf(self._family, root, low)
        return [*path, (leaf, rule)]


def _targets(frontend: Frontend | None, outside: bool) -> tuple[Target, ...]:
    action = frontend and frontend.action_for(outside)
    return action.targets if isinstance(action, Balance) else ()


def _block_inputs(frontend: Frontend, outside: bool) -> object:
    """All that a block's rules depend on, besides its VIP and its targets."""
    action = frontend.action_for(outside)
    return frontend.service, frontend.port_name, isinstance(action, Balance) and action.affinity_seconds


@cache
def _path_to_leaf(family: Family, root: str, low: int) -> tuple[_Path, str]:
    """The path to the leaf chain for addresses whose last byte is `low`, and that chain's name."""
    as_address = IPv6Address if family == 6 else IPv4Address
    middle, leaf = f"{root}-{low & 15:X}", f"{root}-{low:02X}"
    to_middle = f"-d {as_address(low & 15)}/{as_address(15)} -j {middle}"
    return [(root, to_middle), (middle, f"-d {as_address(low)}/{as_address(255)} -j {leaf}")], leaf


def _by_port(vip: Vip, rule: str) -> _Path:
    def step(width: int) -> tuple[str, str]:
        first = vip.port - vip.port % width
        name = f"{_NODE_PORTS}-{vip.protocol[0].upper()}{first}+{width}"
        return name, f"-p {vip.protocol} -m {vip.protocol} --dport {first}:{first + width - 1} -j {name}"

    (middle, to_middle), (leaf, to_leaf) = step(256), step(16)
    return [(_NODE_PORTS, to_middle), (middle, to_leaf), (leaf, rule)]
