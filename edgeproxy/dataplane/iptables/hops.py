"""The rules that carry a flow to another node, for iptables. No I/O."""

from collections.abc import Sequence

from edgeproxy.dataplane.model import HOP_FLAG, HOP_LINK, HOP_MASK, HOP_PORT


def rules(peers: Sequence[str]) -> dict[tuple[str, str], list[str]]:
    """By table and built-in chain."""
    # A target's chain marks a flow's first packet. The others get the mark from the flow.
    restore = (
        f"-m connmark --mark {HOP_FLAG:#x}/{HOP_FLAG:#x} -m conntrack --ctdir ORIGINAL"
        f" -j CONNMARK --restore-mark --nfmask {HOP_MASK:#x} --ctmask {HOP_MASK:#x}"
    )
    tunnel, leaving = f"-p udp -m udp --dport {HOP_PORT}", f"-o {HOP_LINK}"
    from_peers = [f"-s {peer} {tunnel} -j ACCEPT" for peer in peers]
    return {
        ("mangle", "PREROUTING"): [restore],
        ("mangle", "OUTPUT"): [restore],
        ("mangle", "POSTROUTING"): [
            # The outer packet inherits the mark, and would be routed into the tunnel again.
            f"{leaving} -j MARK --set-xmark 0x0/{HOP_MASK:#x}",
            f"{leaving} -p tcp -m tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu",
        ],
        ("nat", "POSTROUTING"): [f"{leaving} -m conntrack --ctstate DNAT -j MASQUERADE --random-fully"],
        # A pod's packet would leave with this node's address, and pass for one of the node's own.
        ("filter", "FORWARD"): [*from_peers, f"{tunnel} -m conntrack --ctstate NEW -j DROP"],
        ("filter", "INPUT"): [*from_peers, f"{tunnel} -j DROP"],
    }
