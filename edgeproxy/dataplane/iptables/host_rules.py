"""The chains that belong to no Service. No I/O."""

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.iptables import dns_rules, hops
from edgeproxy.dataplane.iptables.chains import HOST_PREFIX, PREFIX, masquerade_bit, verdict_mark
from edgeproxy.dataplane.iptables.hooks import Hook, Table
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import HOP_LINK, LOCALHOST_CLIENT, LOCALHOST_LINK, HostRules, Verdict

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
                # wg-quick would drop a reset to its link's address, as coming from a stranger.
                f"-o wg+ {refused} -m addrtype --src-type LOCAL -j REJECT",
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
    by_chain = dns_rules.rules(rules.dns.of_family(family), rules.dns.outside_links)
    for port in rules.health_check_ports:
        by_chain.setdefault(("filter", "INPUT"), []).append(f"-p tcp -m tcp --dport {port} -j ACCEPT")
    if rules.localhost_node_ports and family == 4:
        from_loopback = f"-s 127.0.0.0/8 -o {LOCALHOST_LINK} -j SNAT --to-source {LOCALHOST_CLIENT}"
        by_chain["nat", "POSTROUTING"] = [from_loopback]
    made = hops.tables(family, rules.hops, marks) if rules.hops else {}
    for (name, built_in), lines in by_chain.items():
        if lines:
            table, chain = made.setdefault(name, Table({}, [])), HOST_PREFIX + built_in
            table.chains[chain] = lines
            if built_in != dns_rules.TAKE:
                table.hooks.append(Hook(built_in, chain))
    return made
