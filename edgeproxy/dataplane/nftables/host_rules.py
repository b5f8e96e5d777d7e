"""The table of rules that belong to no Service, as nft text. No I/O."""

from edgeproxy.cluster.records import Family, family_of
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import HostRules
from edgeproxy.dataplane.nftables import hops
from edgeproxy.dataplane.nftables.layout import nft_family
from edgeproxy.scope.dns_addresses import DNS_PORT

TABLE = "edgeproxy-node"

_DNS_HOOKS = {
    "dns-prerouting": "filter hook prerouting priority raw",
    "dns-output": "filter hook output priority raw",
}


def script(family: Family, rules: HostRules, marks: Marks) -> tuple[str, list[str]]:
    """The script, and the chains that it fills. Only those should exist: every hook costs every packet."""
    ip = nft_family(family)
    chains = _dns_rules(ip, [each for each in rules.dns_addresses if family_of(each) == family], rules)
    if rules.hops:
        chains |= hops.rules(family, rules.hops, marks)
    table = f"{ip} {TABLE}"
    lines = [f"flush table {table}"]
    hooks, filled = _DNS_HOOKS | hops.HOOKS, [name for name in chains if chains[name]]
    for name in filled:
        hook = f"{{ type {hooks[name]}; policy accept; }}" if name in hooks else ""
        lines.append(f"add chain {table} {name} {hook}")
        lines += [f"add rule {table} {name} {rule}" for rule in chains[name]]
    return "\n".join(lines) + "\n", filled


def _dns_rules(ip: str, addresses: list[str], rules: HostRules) -> dict[str, list[str]]:
    if not addresses:
        return {}
    ours, transports = f"{{ {', '.join(addresses)} }}", "meta l4proto { tcp, udp }"
    # Every packet meets these rules, so the cheapest test comes first.
    query = f"th dport {DNS_PORT} {transports} {ip} daddr {ours}"
    reply = f"th sport {DNS_PORT} {transports} {ip} saddr {ours}"
    exact = ", ".join(f'"{name}"' for name in rules.outside_links if "*" not in name)
    links = [f"{{ {exact} }}"] * bool(exact) + [
        f'"{name}"' for name in rules.outside_links if "*" in name[1:]
    ]
    guard = [f"{query} iifname {each} drop" for each in links]
    if not rules.dns_untracked:
        return {"dns-prerouting": guard}
    return {
        "dns-prerouting": [*guard, f"{query} notrack"],
        "dns-output": [f"{query} notrack", f"{reply} notrack"],
    }
