"""Where our chains hang in the built-in ones, and the scripts that put them there. No I/O."""

import re
from collections.abc import Iterable, Mapping
from ipaddress import IPv6Address
from typing import NamedTuple

from edgeproxy.dataplane.iptables.chains import HOST_PREFIX, PREFIX, Chains
from edgeproxy.dataplane.iptables.tree import SERVICES

# What a rule matches and where it leads. iptables-save words the rest in its own way, version by version.
_ESSENCE = re.compile(r"(?:^| )(?:-[sdjgi]|--dport|--to-destination) (\S+)")
_SETS_A_MARK = re.compile(r"-j (?:CONN)?MARK ")
_MAY_STAY_AHEAD = re.compile(rf"-j (?:{PREFIX}|KUBE-ROUTER|cali-|CILIUM)")
_CALICO = '--comment "cali:'  # It ends FORWARD with a mark, and would take the last place back.
_WHOLE_ADDRESS = re.compile(r"/(32|128)$")
_DOTTED_IPV6 = re.compile(r"::(ffff:)?\d+\.\d+\.\d+\.\d+")


class Hook(NamedTuple):
    built_in: str
    chain: str
    last: bool = False  # The host's own rules come before it.
    first: bool = False  # It comes before the host's own rules, also those that are added later.


class Table(NamedTuple):
    """Our share of one iptables table."""

    chains: Chains
    hooks: list[Hook]


def parse(saved: str) -> dict[str, Chains]:
    """The tables in the output of `iptables-save`."""
    tables: dict[str, Chains] = {}
    chains: Chains = {}
    for line in saved.splitlines():
        if line.startswith("-A "):
            name, _, rule = line[3:].partition(" ")
            chains.setdefault(name, []).append(rule)
        elif line.startswith(":"):
            chains[line[1:].partition(" ")[0]] = []
        elif line.startswith("*"):
            chains = tables.setdefault(line[1:], {})
    return tables


def same_rules(ours: list[str], saved: list[str] | None) -> bool:
    return saved is not None and list(map(_essence, ours)) == list(map(_essence, saved))


def _essence(rule: str) -> list[str]:
    """iptables-save leaves out a range of all addresses, and may end an IPv6 address in dotted form."""
    words = (_WHOLE_ADDRESS.sub("", word) for word in _ESSENCE.findall(rule) if not word.endswith("/0"))
    return [_DOTTED_IPV6.sub(lambda found: str(IPv6Address(found[0])), word) for word in words]


def is_hooked(hook: Hook, saved: Chains) -> bool:
    """Most need only be ahead of kube-proxy. Network plugins insist on the very first place, and get it."""
    rules, jump = saved.get(hook.built_in, []), f"-j {hook.chain}"
    if jump not in rules:
        return False
    place = rules.index(jump)
    if hook.last:
        return not any(_SETS_A_MARK.search(rule) and _CALICO not in rule for rule in rules[place:])
    if hook.chain.startswith(HOST_PREFIX) and f"-j {SERVICES}" in rules[:place]:
        return False  # The takeover of kube-dns must come before that Service's own rules.
    ahead = [rule for rule in rules[:place] if not _MAY_STAY_AHEAD.search(rule)]
    return not any(hook.first or "-j KUBE-" in rule for rule in ahead)


def script(
    table: str, chains: Mapping[str, list[str]], deleted: Iterable[str] = (), hooking: Iterable[str] = ()
) -> str:
    """For `iptables-restore --noflush`, where declaring a chain empties it. One table is one transaction."""
    deleted = list(deleted)
    lines = [
        *(f":{name} - [0:0]" for name in (*chains, *deleted)),
        *(f"-A {name} {rule}" for name, rules in chains.items() for rule in rules),
        *hooking,
        *(f"-X {name}" for name in deleted),
    ]
    return f"*{table}\n" + "\n".join(lines) + "\nCOMMIT\n" if lines else ""


def replace_script(name: str, wanted: Table, saved: Chains, owned: Iterable[str]) -> str:
    """Make a table hold `wanted` in place of the `owned` chains that it has now."""
    deleted = {chain for chain in owned if chain not in wanted.chains}
    moved = [hook for hook in wanted.hooks if not is_hooked(hook, saved)]
    hooking = [
        f"-D {chain} {rule}"
        for chain, rules in saved.items()
        if not chain.startswith(PREFIX)
        for rule in rules
        if (to := rule.rpartition(" ")[2]) in deleted or any((chain, to) == hook[:2] for hook in moved)
    ]
    hooking += [f"{'-A' if hook.last else '-I'} {hook.built_in} -j {hook.chain}" for hook in moved]
    return script(name, wanted.chains, sorted(deleted), hooking)
