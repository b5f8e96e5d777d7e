"""One frontend as iptables chains of the nat table. No I/O.

The nat table can neither drop nor reject. So it marks such a packet and accepts it, which also keeps it from
kube-proxy's chains, and the filter table does the rest.
"""

import base64
import hashlib
import re
from collections.abc import Sequence
from typing import TypeAlias

from edgeproxy.cluster.records import with_port
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import Balance, Frontend, Masquerade, Target, Verdict, Vip
from edgeproxy.dataplane.slots import BLOCK, blocks, is_large

Chains: TypeAlias = dict[str, list[str]]  # Each chain's rules, without "-A NAME ".

PREFIX = "EDGEPROXY-"
HOST_PREFIX = f"{PREFIX}NODE-"  # For the chains that belong to no Service.
REFUSE, DROP, UNLESS_POD = f"{PREFIX}REFUSE", f"{PREFIX}DROP", f"{PREFIX}MASQ-UNLESS-POD"

_FROM_NODE = "-m addrtype --src-type LOCAL"
_NOT_IN_A_NAME = re.compile(r"[^a-z0-9./-]")


def masquerade_bit(marks: Marks) -> str:
    return f"{marks.masquerade:#x}/{marks.masquerade:#x}"


def verdict_mark(marks: Marks, verdict: Verdict) -> str:
    """The mark by which the nat table asks the filter table to refuse or drop a packet.

    No other packet has it: it sets bits of a hop's id without the hop's flag, and the masquerade bit on a
    flow that is not translated. Only the id's lowest eight bits take part, since Cilium rewrites the
    default mask's other four on the way.
    """
    id_bits = sum(marks.bits[:-2][:8])
    value = marks.masquerade | id_bits ^ marks.bits[verdict is Verdict.DROP]
    return f"{value:#x}/{marks.masquerade | marks.hop_flag | id_bits:#x}"


def mark_for_masquerade(marks: Marks) -> str:
    return f"-j MARK --set-xmark {masquerade_bit(marks)}"


def shared_chains(pod_cidrs: Sequence[str], marks: Marks) -> Chains:
    return {
        REFUSE: [f"-j MARK --set-xmark {verdict_mark(marks, Verdict.REFUSE)}", "-j ACCEPT"],
        DROP: [f"-j MARK --set-xmark {verdict_mark(marks, Verdict.DROP)}", "-j ACCEPT"],
        UNLESS_POD: [*(f"-s {cidr} -j RETURN" for cidr in pod_cidrs), mark_for_masquerade(marks)],
    }


def _digest(*parts: object) -> str:
    """16 characters, as a chain's name may have 28."""
    return base64.b32encode(hashlib.blake2s(repr(parts).encode(), digest_size=10).digest()).decode()


def entry_rule(frontend: Frontend) -> str:
    vip = frontend.vip
    address = f"-d {vip.address} " if vip.address else ""
    comment = _NOT_IN_A_NAME.sub("_", "/".join(frontend.service))[:128]
    match = f"{address}-p {vip.protocol} -m {vip.protocol} --dport {vip.port}"
    return f'{match} -m comment --comment "{comment}" -j {_entry(vip)}'


def _entry(vip: Vip) -> str:
    return f"{PREFIX}F-{_digest(*vip)}"


def frontend_chains(frontend: Frontend, pod_cidrs: Sequence[str], marks: Marks) -> Chains:
    """The chains that a flow to this VIP passes. Those of a large frontend lead on to its `block_chains`."""
    entry = _entry(frontend.vip)
    rules = [f"{_FROM_NODE} -j RETURN"] if frontend.ignores_node else []
    chains = {entry: rules}
    if frontend.allowed_sources is not None:
        guard = entry.replace("-F-", "-G-")
        chains[guard] = [*(f"-s {cidr} -j RETURN" for cidr in frontend.allowed_sources), f"-j {DROP}"]
        rules.append(f"-j {guard}")
    if frontend.outside is None:
        rules += _action_rules(frontend, False, chains, marks)
    else:
        inside = entry.replace("-F-", "-I-")
        chains[inside] = _action_rules(frontend, False, chains, marks)
        rules += [f"{match} -g {inside}" for match in (*(f"-s {cidr}" for cidr in pod_cidrs), _FROM_NODE)]
        rules += _action_rules(frontend, True, chains, marks)
    return chains


def _action_rules(frontend: Frontend, outside: bool, chains: Chains, marks: Marks) -> list[str]:
    action = frontend.action_for(outside) or frontend.action
    if not isinstance(action, Balance):
        # Returning from a ClusterIP's chain would meet the rule that refuses its undefined ports.
        ignore = "ACCEPT" if frontend.is_cluster_ip else "RETURN"
        return ["-j " + {Verdict.REFUSE: REFUSE, Verdict.DROP: DROP, Verdict.IGNORE: ignore}[action]]
    rules = {
        Masquerade.NEVER: [],
        Masquerade.ALWAYS: [mark_for_masquerade(marks)],
        Masquerade.UNLESS_POD: [f"-j {UNLESS_POD}"],
        Masquerade.FROM_NODE: [f"{_FROM_NODE} {mark_for_masquerade(marks)}"],
    }[action.masquerade]
    if not is_large(action.targets):
        recalls, picks = _target_rules(frontend, action, action.targets, chains, marks)
        return rules + recalls + picks
    recalls, picks = [], []
    for index, block in enumerate(blocks(size := len(action.targets))):
        recall, pick = _block_names(frontend.vip, outside, index)
        recalls.append(f"-j {recall}")
        picks.append(f"{_chance(len(block), size - block.start)}-j {pick}")
    return rules + recalls * bool(action.affinity_seconds) + picks


def block_chains(
    frontend: Frontend, outside: bool, slots: Sequence[Target], index: int, marks: Marks
) -> Chains:
    """One block of a large frontend's slots. There are none past the last slot."""
    action, targets = frontend.action_for(outside), slots[index * BLOCK : (index + 1) * BLOCK]
    if not (targets and isinstance(action, Balance)):
        return {}
    chains: Chains = {}
    rules = _target_rules(frontend, action, targets, chains, marks, outside)
    names = _block_names(frontend.vip, outside, index)
    return chains | {name: lines for name, lines in zip(names, rules, strict=True) if lines}


def _block_names(vip: Vip, outside: bool, index: int) -> tuple[str, str]:
    digest = _digest(*vip, outside, index)
    return f"{PREFIX}R-{digest}", f"{PREFIX}B-{digest}"


def _chance(share: int, left: int) -> str:
    return f"-m statistic --mode random --probability {share / left:.10f} " if share < left else ""


def _target_rules(
    frontend: Frontend,
    action: Balance,
    targets: Sequence[Target],
    chains: Chains,
    marks: Marks,
    *salt: object,
) -> tuple[list[str], list[str]]:
    """The rules that return a client to its endpoint, and those that pick one at random.

    A target that needs a chain of its own gets it in `chains`, under a name that also depends on `salt`.
    """
    recalls, picks = [], []
    protocol = f"-p {frontend.vip.protocol} "
    for index, target in enumerate(targets):
        chance = _chance(1, len(targets) - index)
        translate = f"-j DNAT --to-destination {with_port(target.address, target.port)}"
        if not (action.affinity_seconds or target.hop):
            picks.append(protocol + chance + translate)
            continue
        own = f"{PREFIX}T-{_digest(*frontend.vip, target.address, target.port, target.hop, *salt)}"
        chains[own] = [*_hop_rules(target, marks), protocol + translate]
        picks.append(f"{chance}-j {own}")
        if action.affinity_seconds:
            # The list is named for the Service's port, so that all of its frontends share it.
            clients = _digest(
                frontend.service, frontend.port_name, protocol, target.address, target.port, target.hop
            )
            recent = f"-m recent --name {PREFIX}{clients}"
            chains[own].insert(0, f"{recent} --set")
            recalls.append(f"{recent} --rcheck --seconds {action.affinity_seconds} --reap -j {own}")
    return recalls, picks


def _hop_rules(target: Target, marks: Marks) -> list[str]:
    mark = f"--set-xmark {marks.of_hop(target.hop):#x}/{marks.hop_mask:#x}"
    return [f"-j CONNMARK {mark}", f"-j MARK {mark}"] if target.hop else []
