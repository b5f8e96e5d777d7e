"""The rules that bring queries to the agent, for iptables. No I/O."""

from collections.abc import Sequence

from edgeproxy.cluster.records import with_port
from edgeproxy.dataplane.iptables.chains import HOST_PREFIX
from edgeproxy.dataplane.model import CHECK_PORTS, DnsListener
from edgeproxy.scope.dns_addresses import DNS_PORT

TAKE = "DNS"  # A chain of ours that hangs in no built-in one.


def rules(listeners: Sequence[DnsListener], outside_links: Sequence[str]) -> dict[tuple[str, str], list[str]]:
    """By table and chain: a built-in one, or TAKE."""
    made: dict[tuple[str, str], list[str]] = {}
    outside = [link.replace("*", "+") for link in outside_links if link != "*"]

    def add(table: str, chain: str, *lines: str) -> None:
        made.setdefault((table, chain), []).extend(lines)

    for listener in listeners:
        address, protocol = listener.vip.address, f"-p {listener.vip.protocol} -m {listener.vip.protocol}"
        table, destination = "nat" if listener.tracked else "raw", with_port(address, listener.port)
        # A translation that changes nothing still keeps the Services' rules from making theirs.
        take = f"-j DNAT --to-destination {destination}" if listener.tracked else "-j CT --notrack"
        query, reply = f"{protocol} --dport {DNS_PORT}", f"-s {address} {protocol} --sport {listener.port}"
        if (table, TAKE) not in made:
            add(table, TAKE, *(f"-i {link} -j RETURN" for link in outside))
        add(table, "PREROUTING", f"-d {address} {query} -j {HOST_PREFIX}{TAKE}")
        if listener.links is None:
            add(table, TAKE, f"-d {address} {query} {take}")
        else:
            checks = f"--sport {CHECK_PORTS[0]}:{CHECK_PORTS[-1]}"
            add(table, TAKE, f"-d {address} {protocol} {checks} --dport {DNS_PORT} {take}")
            add(table, TAKE, *(f"-d {address} -i {link} {query} {take}" for link in listener.links))
        if listener.for_node:
            add(table, "OUTPUT", f"-d {address} {query} {take}")
        if not listener.tracked:
            add("raw", "OUTPUT", f"{reply} -j CT --notrack")
        # Drop queries from the LAN. This is in mangle, where no other program's ACCEPT comes first. A query
        # that was translated to one of kube-dns's pods is forwarded, and never meets these rules.
        for port in sorted({DNS_PORT, listener.port}):
            drops = (f"-d {address} -i {link} {protocol} --dport {port} -j DROP" for link in outside)
            add("mangle", "INPUT", *drops)
        # Untracked packets match no firewall's rule for established flows.
        add("filter", "INPUT", f"-d {address} {protocol} --dport {listener.port} -j ACCEPT")
        add("filter", "OUTPUT", f"{reply} -j ACCEPT")
    return made
