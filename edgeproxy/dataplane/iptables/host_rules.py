"""The chains that belong to no Service. No I/O."""

from edgeproxy.cluster.records import Family, family_of
from edgeproxy.dataplane.iptables import hops
from edgeproxy.dataplane.iptables.chains import HOST_PREFIX, PREFIX, masquerade_bit, verdict_mark
from edgeproxy.dataplane.iptables.hooks import Hook, Table
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import HOP_LINK, HostRules, Verdict
from edgeproxy.scope.dns_addresses import DNS_PORT

_VERDICTS, ACCEPT_CHAIN = f"{PREFIX}VERDICTS", f"{PREFIX}ACCEPT"


def services_filter(marks: Marks) -> Table:
    """Carries out what the nat table decided, and lets Service traffic past a FORWARD policy of DROP."""
    untranslated = "-m conntrack --ctstate NEW -m conntrack ! --ctstate DNAT"
    refused, dropped = (
        f"-m mark --mark {verdict_mark(marks, verdict)} {untranslated}"
        for verdict in (Verdict.REFUSE, Verdict.DROP)
    )
    return Table(
        {
            _VERDICTS: [
                # A reset, since the kernel limits the rate of ICMP errors.
                f"-p tcp {refused} -j REJECT --reject-with tcp-reset",
                f"{refused} -j REJECT",
                f"{dropped} -j DROP",
            ],
            ACCEPT_CHAIN: [
                f"-m mark --mark {masquerade_bit(marks)} -m conntrack --ctstate DNAT -j ACCEPT",
                "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
                f"-i {HOP_LINK} -j ACCEPT",
                f"-o {HOP_LINK} -j ACCEPT",
            ],
        },
        [
            *(Hook(built_in, _VERDICTS) for built_in in ("INPUT", "FORWARD", "OUTPUT")),
            Hook("FORWARD", ACCEPT_CHAIN, last=True),  # It only overrides the chain's policy.
        ],
    )


def tables(family: Family, rules: HostRules, marks: Marks) -> dict[str, Table]:
    parts = [_dns_rules([each for each in rules.dns_addresses if family_of(each) == family], rules)]
    parts.append(
        {
            ("filter", "INPUT"): [
                f"-p tcp -m tcp --dport {port} -j ACCEPT" for port in rules.health_check_ports
            ]
        }
    )
    made = hops.tables(family, rules.hops, marks) if rules.hops else {}
    for part in parts:
        for (name, built_in), lines in part.items():
            if lines:
                table, chain = made.setdefault(name, Table({}, [])), HOST_PREFIX + built_in
                if chain not in table.chains:
                    table.hooks.append(Hook(built_in, chain))
                table.chains.setdefault(chain, []).extend(lines)
    return made


def _dns_rules(addresses: list[str], rules: HostRules) -> dict[tuple[str, str], list[str]]:
    pairs = [
        (address, f"-p {protocol} -m {protocol}") for address in addresses for protocol in ("udp", "tcp")
    ]
    queries = [f"-d {address} {protocol} --dport {DNS_PORT}" for address, protocol in pairs]
    replies = [f"-s {address} {protocol} --sport {DNS_PORT}" for address, protocol in pairs]
    guard = [
        f"-d {address} -i {link.replace('*', '+')} {protocol} --dport {DNS_PORT} -j DROP"
        for address, protocol in pairs
        for link in rules.outside_links
        if link != "*"
    ]

    def untracked(matches: list[str]) -> list[str]:
        return [f"{match} -j CT --notrack" for match in matches] if rules.dns_untracked else []

    return {
        ("raw", "PREROUTING"): guard + untracked(queries),
        ("raw", "OUTPUT"): untracked(queries + replies),
        # Untracked packets match no firewall's rule for established flows.
        ("filter", "INPUT"): [f"{match} -j ACCEPT" for match in queries],
        ("filter", "OUTPUT"): [f"{match} -j ACCEPT" for match in replies],
    }
