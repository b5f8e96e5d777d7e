"""The table of rules that belong to no Service, as nft text. No I/O."""

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import LOCALHOST_CLIENT, LOCALHOST_LINK, HostRules
from edgeproxy.dataplane.nftables import dns_rules, far_guard, hops
from edgeproxy.dataplane.nftables.layout import nft_family

TABLE = "edgeproxy-node"

_LOCALHOST_HOOK = {"localhost": "nat hook postrouting priority 80"}


def script(family: Family, rules: HostRules, marks: Marks) -> tuple[str, list[str]]:
    """The script, and the chains that it fills. Only those should exist: every hook costs every packet."""
    ip = nft_family(family)
    chains = dns_rules.rules(ip, rules.dns.of_family(family), rules.dns.outside_links)
    if rules.hops:
        chains |= hops.rules(family, rules.hops, marks)
    if rules.hops and rules.hops.far:
        chains |= far_guard.rules(family, rules.hops.far, marks)
    if rules.localhost_node_ports and family == 4:
        chains["localhost"] = [f'oifname "{LOCALHOST_LINK}" ip saddr 127.0.0.0/8 snat to {LOCALHOST_CLIENT}']
    table = f"{ip} {TABLE}"
    lines = [f"flush table {table}"]
    hooks = dns_rules.HOOKS | hops.HOOKS | far_guard.HOOKS | _LOCALHOST_HOOK
    filled = [name for name in chains if chains[name]]
    for name in filled:
        hook = f"{{ type {hooks[name]}; policy accept; }}" if name in hooks else ""
        lines.append(f"add chain {table} {name} {hook}")
        lines += [f"add rule {table} {name} {rule}" for rule in chains[name]]
    return "\n".join(lines) + "\n", filled
