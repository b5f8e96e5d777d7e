"""The rules that carry a flow to another node, as nft text. No I/O."""

from collections.abc import Sequence

from edgeproxy.dataplane.model import HOP_FLAG, HOP_LINK, HOP_MASK, HOP_PORT

HOOKS = {
    "hop-prerouting": "filter hook prerouting priority -150",
    "hop-output": "route hook output priority -150",
    "hop-input": "filter hook input priority -10",
    "hop-forward": "filter hook forward priority -10",
    "hop-leave": "filter hook postrouting priority -150",
    "hop-masquerade": "nat hook postrouting priority 80",
}


def rules(ip: str, peers: Sequence[str]) -> dict[str, list[str]]:
    # The picker marks a flow's first packet. The others get the mark from the flow.
    restore = f"ct mark & {HOP_FLAG:#x} != 0 ct direction original meta mark set ct mark"
    strangers = f"{ip} saddr != {{ {', '.join(peers)} }}" if peers else ""
    leaving = f'oifname "{HOP_LINK}"'
    return {
        "hop-prerouting": [restore],
        "hop-output": [restore],
        "hop-input": [f"udp dport {HOP_PORT} {strangers} drop"],
        # A pod's packet would leave with this node's address, and pass for one of the node's own.
        "hop-forward": [f"udp dport {HOP_PORT} ct state new {strangers} drop"],
        "hop-leave": [
            # The outer packet inherits the mark, and would be routed into the tunnel again.
            f"{leaving} meta mark set meta mark & {~HOP_MASK & 0xFFFFFFFF:#x}",
            f"{leaving} tcp flags & syn == syn tcp option maxseg size set rt mtu",
        ],
        "hop-masquerade": [f"{leaving} ct status dnat masquerade fully-random"],
    }
