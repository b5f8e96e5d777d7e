"""One frontend as iptables chains of the nat table. No I/O.

The nat table can neither drop nor reject. So it marks such a packet and accepts it, which also keeps it from
kube-proxy's chains, and the filter table does the rest.
"""

import base64
import hashlib
import re
from collections.abc import Sequence

from edgeproxy.dataplane.iptables.tools import Chains
from edgeproxy.dataplane.model import (
    HOP_FLAG,
    HOP_MASK,
    MASQUERADE_MARK,
    Action,
    Balance,
    Door,
    Frontend,
    Masquerade,
    Target,
    Verdict,
)

PREFIX = "EDGEPROXY-"
REFUSE, DROP, UNLESS_POD = f"{PREFIX}REFUSE", f"{PREFIX}DROP", f"{PREFIX}MASQ-UNLESS-POD"

# Values of the hop field that are no hop, since they lack HOP_FLAG.
REFUSE_MARK, DROP_MARK = f"0xffe/{HOP_MASK:#x}", f"0xffd/{HOP_MASK:#x}"
MASQUERADE_BIT = f"{MASQUERADE_MARK:#x}/{MASQUERADE_MARK:#x}"

_MARK = f"-j MARK --set-xmark {MASQUERADE_BIT}"
_FROM_NODE = "-m addrtype --src-type LOCAL"
_NOT_IN_A_NAME = re.compile(r"[^a-z0-9./-]")


def shared_chains(pod_cidrs: Sequence[str]) -> Chains:
    return {
        REFUSE: [f"-j MARK --set-xmark {REFUSE_MARK}", "-j ACCEPT"],
        DROP: [f"-j MARK --set-xmark {DROP_MARK}", "-j ACCEPT"],
        UNLESS_POD: [*(f"-s {cidr} -j RETURN" for cidr in pod_cidrs), _MARK],
    }


def _digest(*parts: object) -> str:
    """16 characters, as a chain's name may have 28."""
    return base64.b32encode(hashlib.blake2s(repr(parts).encode(), digest_size=10).digest()).decode()


def entry_rule(frontend: Frontend) -> str:
    door = frontend.door
    address = f"-d {door.address} " if door.address else ""
    comment = _NOT_IN_A_NAME.sub("_", "/".join(frontend.service))[:128]
    match = f"{address}-p {door.protocol} -m {door.protocol} --dport {door.port}"
    return f'{match} -m comment --comment "{comment}" -j {_entry(door)}'


def _entry(door: Door) -> str:
    return f"{PREFIX}F-{_digest(*door)}"


def frontend_chains(frontend: Frontend, pod_cidrs: Sequence[str]) -> Chains:
    entry = _entry(frontend.door)
    rules = [f"{_FROM_NODE} -j RETURN"] if frontend.ignores_node else []
    chains = {entry: rules}
    if frontend.allowed_sources is not None:
        guard = entry.replace("-F-", "-G-")
        chains[guard] = [*(f"-s {cidr} -j RETURN" for cidr in frontend.allowed_sources), f"-j {DROP}"]
        rules.append(f"-j {guard}")
    if frontend.outside is None:
        rules += _action_rules(frontend, frontend.action, chains)
    else:
        inside = entry.replace("-F-", "-I-")
        chains[inside] = _action_rules(frontend, frontend.action, chains)
        rules += [f"{match} -g {inside}" for match in (*(f"-s {cidr}" for cidr in pod_cidrs), _FROM_NODE)]
        rules += _action_rules(frontend, frontend.outside, chains)
    return chains


def _action_rules(frontend: Frontend, action: Action, chains: Chains) -> list[str]:
    if not isinstance(action, Balance):
        # Returning from a ClusterIP's chain would meet the rule that refuses its undefined ports.
        ignore = "ACCEPT" if frontend.is_cluster_ip else "RETURN"
        return ["-j " + {Verdict.REFUSE: REFUSE, Verdict.DROP: DROP, Verdict.IGNORE: ignore}[action]]
    rules = {
        Masquerade.NEVER: [],
        Masquerade.ALWAYS: [_MARK],
        Masquerade.UNLESS_POD: [f"-j {UNLESS_POD}"],
        Masquerade.FROM_NODE: [f"{_FROM_NODE} {_MARK}"],
    }[action.masquerade]
    picks = []
    for index, target in enumerate(action.targets):
        left = len(action.targets) - index
        chance = f"-m statistic --mode random --probability {1 / left:.10f} " if left > 1 else ""
        host = f"[{target.address}]" if frontend.door.family == 6 else target.address
        protocol, translate = (
            f"-p {frontend.door.protocol} ",
            f"-j DNAT --to-destination {host}:{target.port}",
        )
        if not (action.affinity_seconds or target.hop):
            picks.append(protocol + chance + translate)
            continue
        own = f"{PREFIX}T-{_digest(*frontend.door, target.address, target.port, target.hop)}"
        chains[own] = [*_hop_rules(target), protocol + translate]
        picks.append(f"{chance}-j {own}")
        if action.affinity_seconds:
            # The list is named for the Service's port, so that all of its frontends share it.
            clients = _digest(
                frontend.service, frontend.port_name, protocol, target.address, target.port, target.hop
            )
            recent = f"-m recent --name {PREFIX}{clients}"
            chains[own].insert(0, f"{recent} --set")
            rules.append(f"{recent} --rcheck --seconds {action.affinity_seconds} --reap -j {own}")
    return rules + picks


def _hop_rules(target: Target) -> list[str]:
    mark = f"--set-xmark {HOP_FLAG | target.hop:#x}/{HOP_MASK:#x}"
    return [f"-j CONNMARK {mark}", f"-j MARK {mark}"] if target.hop else []
