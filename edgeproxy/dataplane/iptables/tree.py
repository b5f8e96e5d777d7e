"""All Service chains of the nat table, and which of them a change touches. No I/O.

iptables can only walk a list. So vips hang in a tree, two levels of sixteen branches by the low bits of the
address, or by ranges of a NodePort: at 5,000 Services a packet meets some 40 rules.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from ipaddress import IPv4Address, IPv6Address
from typing import TypeAlias

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.iptables import chains
from edgeproxy.dataplane.iptables.chains import PREFIX, Chains
from edgeproxy.dataplane.marks import DEFAULT_MARKS, Marks
from edgeproxy.dataplane.model import HOP_LINK, Change, Frontend

SERVICES, POSTROUTING = f"{PREFIX}SERVICES", f"{PREFIX}POSTROUTING"
_ADDRESSES, _NODE_PORTS, _HAIRPINS = f"{PREFIX}ADDR", f"{PREFIX}PORT", f"{PREFIX}HAIRPIN"
_ROOTS = (_ADDRESSES, _NODE_PORTS, _HAIRPINS)

_Path: TypeAlias = list[tuple[str, str]]  # From a root to a leaf: each chain, and its rule on the way.
_Way: TypeAlias = tuple[_Path, str]  # The path to a leaf, and that leaf.


class Tree:
    def __init__(self, family: Family, pod_cidrs: Sequence[str], marks: Marks = DEFAULT_MARKS) -> None:
        self._family, self._marks = family, marks
        self._pod_cidrs = pod_cidrs
        self._frontend_chains: Chains = {}
        self._branches: dict[str, Counter[str]] = {
            root: Counter() for root in _ROOTS
        }  # Rules, and their users.

    def all_chains(self) -> Chains:
        loopback = "::1/128" if self._family == 6 else "127.0.0.0/8"
        fixed = {
            SERVICES: [f"-j {_ADDRESSES}", f"! -d {loopback} -m addrtype --dst-type LOCAL -j {_NODE_PORTS}"],
            POSTROUTING: [
                "-m conntrack ! --ctstate DNAT -j RETURN",  # The bit may be part of another program's mark.
                f"-o {HOP_LINK} -j RETURN",  # A hop has a source address of its own.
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
        """Its own, and those on the way to them."""
        way = {name: self._branch(name) for path in self._paths(frontend) for name, _ in path}
        return way | chains.frontend_chains(frontend, self._pod_cidrs, self._marks)

    def apply(self, changes: Iterable[Change]) -> tuple[Chains, list[str]]:
        """Return the chains to write, and those to delete."""
        written: Chains = {}
        deleted: list[str] = []
        touched: set[str] = set()
        for old, new in changes:
            after = chains.frontend_chains(new, self._pod_cidrs, self._marks) if new else {}
            for name in (
                chains.frontend_chains(old, self._pod_cidrs, self._marks).keys() - after.keys() if old else ()
            ):
                deleted.append(name)
                del self._frontend_chains[name]
            written |= {
                name: rules for name, rules in after.items() if self._frontend_chains.get(name) != rules
            }
            self._frontend_chains |= after
            for step, frontend in ((1, new), (-1, old)):
                for path in self._paths(frontend) if frontend else ():
                    touched.update(name for name, rule in path if self._count(name, rule, step))
        for name in touched:
            if self._branches[name] or name in _ROOTS:
                written[name] = self._branch(name)
            else:
                deleted.append(name)
                del self._branches[name]
        return written, deleted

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
            paths = [_with_leaf_rule(_port_way(vip.protocol, vip.port), entry)]
        else:
            paths = [self._by_address(_ADDRESSES, vip.address, entry)]
        if frontend.is_cluster_ip:
            paths.append(self._by_address(_ADDRESSES, vip.address, f"-d {vip.address} -j {chains.REFUSE}"))
        if frontend.is_gateway:  # As a branch is sorted, this comes ahead of its ports.
            paths.append([(_NODE_PORTS, f"-d {vip.address} -j RETURN")])
        for own in {
            each.address for balance in frontend.balances() for each in balance.targets if each.local
        }:
            paths.append(
                self._by_address(
                    _HAIRPINS, own, f"-s {own} -d {own} {chains.mark_for_masquerade(self._marks)}"
                )
            )
        return paths

    def _by_address(self, root: str, address: str, rule: str) -> _Path:
        low = IPv6Address(address).packed[-1] if self._family == 6 else int(address.rpartition(".")[2])
        return _with_leaf_rule(_address_way(self._family, root, low), rule)


@cache
def _address_way(family: Family, root: str, low: int) -> _Way:
    as_address = IPv6Address if family == 6 else IPv4Address
    middle, leaf = f"{root}-{low & 15:X}", f"{root}-{low:02X}"
    to_middle = f"-d {as_address(low & 15)}/{as_address(15)} -j {middle}"
    return [(root, to_middle), (middle, f"-d {as_address(low)}/{as_address(255)} -j {leaf}")], leaf


def _port_way(protocol: str, port: int) -> _Way:
    def step(width: int) -> tuple[str, str]:
        first = port - port % width
        name = f"{_NODE_PORTS}-{protocol[0].upper()}{first}+{width}"
        return name, f"-p {protocol} -m {protocol} --dport {first}:{first + width - 1} -j {name}"

    (middle, to_middle), (leaf, to_leaf) = step(256), step(16)
    return [(_NODE_PORTS, to_middle), (middle, to_leaf)], leaf


def _with_leaf_rule(way: _Way, rule: str) -> _Path:
    return [*way[0], (way[1], rule)]
