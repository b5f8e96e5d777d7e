"""The rules that bring queries to the agent, as nft text. No I/O."""

from collections.abc import Iterable, Sequence

from edgeproxy.cluster.records import with_port
from edgeproxy.dataplane.model import CHECK_PORTS, DnsListener
from edgeproxy.scope.dns_addresses import DNS_PORT

# A chain whose hook or priority changes needs a new name. Otherwise an upgrade must delete the whole table.
HOOKS = {
    "dns-raw-prerouting": "filter hook prerouting priority raw",
    # A port is rewritten after every other chain on the way in, and before them on the way out. So firewalls,
    # network policies and conntrack see only port 53.
    "dns-input": "filter hook input priority 300",
    "dns-raw-output": "filter hook output priority -310",
    # Ahead of the Services' chains: the first translation of a flow is the one that counts.
    "dns-nat-prerouting": "nat hook prerouting priority -111",
    "dns-nat-output": "nat hook output priority -111",
}


def rules(ip: str, listeners: Sequence[DnsListener], outside_links: Sequence[str]) -> dict[str, list[str]]:
    """By chain. A chain comes before those that jump to it."""
    if not listeners:
        return {}
    # Every packet meets the hooks' rules, so each is one comparison of a port, which the kernel does inline.
    # Each lookup in a set costs as much as several such rules. UDP comes first, and a match ends the chain.
    listeners = sorted(listeners, key=lambda each: each.vip.protocol != "udp")
    ports = sorted({DNS_PORT, *(each.port for each in listeners)})
    exact = [f'"{name}"' for name in outside_links if "*" not in name]
    outside = [_set(exact)] * bool(exact) + [f'"{name}"' for name in outside_links if "*" in name[1:]]
    chains: dict[str, list[str]] = {}

    def add(
        hook: str, matches: Iterable[str], chain: str, lines: list[str], first: Iterable[str] = ()
    ) -> None:
        """Make a chain of `first` and `lines`, and jump to it from the hook on each of `matches`."""
        if lines:
            chains[chain] = [*first, *lines]
            chains[hook] = [*chains.pop(hook, []), *(f"{match} jump {chain}" for match in matches)]

    leaving = [rule for each in listeners for rule in _reply(ip, each)]
    from_sockets = [f"th sport {port}" for port in sorted({each.port for each in listeners})]
    add("dns-raw-output", from_sockets, "dns-reply", leaving)
    query, not_ours = [f"th dport {DNS_PORT}"], [f"iifname {each} return" for each in outside]
    for tracked, kind, prefix in ((False, "untrack", "dns-raw"), (True, "translate", "dns-nat")):
        chosen = [each for each in listeners if each.tracked == tracked]
        from_pods = [rule for each in chosen for rule in _take_from_pods(ip, each)]
        add(f"{prefix}-prerouting", query, f"dns-{kind}", from_pods, not_ours)
        from_node = [f"{_to(ip, each)} {_take(each)}" for each in chosen if each.for_node]
        add(f"{prefix}-output", query, f"dns-{kind}-own", from_node)
    ours = _set(dict.fromkeys(each.vip.address for each in listeners))
    arriving = [f"iifname {each} meta l4proto {{ tcp, udp }} {ip} daddr {ours} drop" for each in outside]
    arriving += [rule for each in listeners if each.rewritten for rule in _rewrite_query(ip, each)]
    add("dns-input", (f"th dport {port}" for port in ports), "dns-query", arriving)
    return chains


def _to(ip: str, listener: DnsListener) -> str:
    return f"{ip} daddr {listener.vip.address} {listener.vip.protocol} dport {DNS_PORT}"


def _take(listener: DnsListener) -> str:
    """A translation that changes nothing still keeps the Services' rules from making theirs."""
    destination = with_port(listener.vip.address, listener.filtered_port)
    return f"dnat to {destination}" if listener.tracked else "notrack accept"


def _take_from_pods(ip: str, listener: DnsListener) -> list[str]:
    if listener.links is None:
        return [f"{_to(ip, listener)} {_take(listener)}"]
    clients = [f"{listener.vip.protocol} sport {CHECK_PORTS[0]}-{CHECK_PORTS[-1]}"]
    if listener.links:
        clients.append("iifname " + _set(f'"{name}"' for name in listener.links))
    return [f"{_to(ip, listener)} {each} {_take(listener)}" for each in clients]


def _rewrite_query(ip: str, listener: DnsListener) -> list[str]:
    rewrite = f"{listener.vip.protocol} dport set {listener.port}"
    lines = [f"{_to(ip, listener)} {rewrite} accept"]
    if listener.vip.protocol == "udp" and listener.vip.family == 4:
        # Zero means that the sender made no checksum, and nft 1.0.6 would adjust it all the same.
        lines.insert(0, f"{_to(ip, listener)} udp checksum 0 {rewrite} udp checksum set 0 accept")
    return lines


def _reply(ip: str, listener: DnsListener) -> list[str]:
    protocol = listener.vip.protocol
    steps = [f"{protocol} sport set {DNS_PORT}"] * listener.rewritten + ["notrack"] * (not listener.tracked)
    match = f"{ip} saddr {listener.vip.address} {protocol} sport {listener.port}"
    return [f"{match} {' '.join(steps)} accept"] if steps else []


def _set(members: Iterable[str]) -> str:
    return f"{{ {', '.join(members)} }}"
