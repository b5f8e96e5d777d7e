"""The chains that let Service traffic past a host whose iptables drop whatever they do not accept. No I/O.

A drop in any table is final, so these go where the drop is, whichever back end has the Services. They come
after the host's own rules, and override only its default.
"""

import re
from collections.abc import Collection

from edgeproxy.dataplane.iptables import hooks
from edgeproxy.dataplane.iptables.chains import Chains, masquerade_bit
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import FAR_LINK, HOP_LINK, WIREGUARD_LINK, Vip

# Unlike the iptables back end's names, so that it never takes these for leftovers of its own.
PREFIX = "EDGEPROXY."
BUILT_IN = ("FORWARD", "INPUT")

_CATCH_ALL = re.compile(r'(-m comment --comment ("[^"]*"|\S+) )?-j (DROP|REJECT( --reject-with \S+)?)')


def rules(unmasqueraded: Collection[Vip], health_check_ports: Collection[int], marks: Marks) -> Chains:
    """By built-in chain. A flow that keeps its source has no mark, and is known by what it asked for."""

    def asked_for(vip: Vip) -> str:
        address = f" --ctorigdst {vip.address}" if vip.address else ""
        return f"-p {vip.protocol} -m conntrack --ctstate DNAT{address} --ctorigdstport {vip.port}"

    forwarded = [
        "-m conntrack --ctstate RELATED,ESTABLISHED",
        f"-m mark --mark {masquerade_bit(marks)} -m conntrack --ctstate DNAT",
        f"-i {HOP_LINK}",
        f"-o {HOP_LINK}",
        *map(asked_for, sorted(unmasqueraded)),
    ]
    received = [f"-p tcp -m tcp --dport {port}" for port in sorted(health_check_ports)]
    return {
        "FORWARD": [f"{match} -j ACCEPT" for match in forwarded],
        "INPUT": [f"{match} -j ACCEPT" for match in received],
    }


def with_wireguard(chains: Chains) -> Chains:
    """The hops' own rules have already dropped whatever a peer may not send."""
    more = {
        "FORWARD": [f"-i {FAR_LINK}", f"-o {FAR_LINK}", f"-i {WIREGUARD_LINK} -o {WIREGUARD_LINK}"],
        "INPUT": [f"-i {WIREGUARD_LINK}"],
    }
    return {name: [*chains[name], *(f"{match} -j ACCEPT" for match in more[name])] for name in BUILT_IN}


def script(wanted: Chains, saved: str, rewrite: bool) -> str:
    """What makes the filter table right, given its `iptables-save`. `rewrite` trusts none of our rules."""
    table = hooks.parse(saved).get("filter", {})
    written: Chains = {}
    deleted, hooking = [], []
    for built_in in BUILT_IN:
        chain, present = PREFIX + built_in, table.get(built_in, [])
        jump = f"-j {chain}"
        others = [rule for rule in present if rule != jump]
        end = next((place for place, rule in enumerate(others) if _CATCH_ALL.fullmatch(rule)), len(others))
        drops = end < len(others) or f"\n:{built_in} DROP " in saved
        unhook = [f"-D {built_in} {jump}"] * present.count(jump)
        if drops and wanted.get(built_in):
            if rewrite or not hooks.same_rules(wanted[built_in], table.get(chain)):
                written[chain] = wanted[built_in]
            if jump not in present[: end + 1]:
                place = f"-I {built_in} {end + 1}" if end < len(others) else f"-A {built_in}"
                hooking += [*unhook, f"{place} {jump}"]
        elif chain in table:
            hooking += unhook
            deleted.append(chain)
    return hooks.script("filter", written, deleted, hooking)
