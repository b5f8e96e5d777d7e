"""The rules that carry a flow to another node, for iptables. No I/O.

A target's chain marks a flow and its first packet. The other packets get the mark from the flow.
"""

from edgeproxy.cluster.records import Family, family_of
from edgeproxy.dataplane.iptables import far_guard
from edgeproxy.dataplane.iptables.chains import HOST_PREFIX
from edgeproxy.dataplane.iptables.hooks import Hook, Table
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import HOP_PORT, hop_links
from edgeproxy.scope.findings import HopRules

_MARK, _MARK_AGAIN, _GUARD, _LOCAL, _ASTRAY, _LEAVE, _SOURCE, _INPUT, _FORWARD = (
    f"{HOST_PREFIX}HOP-{name}"
    for name in ("MARK", "REMARK", "GUARD", "LOCAL", "ASTRAY", "LEAVE", "SOURCE", "INPUT", "FORWARD")
)


def tables(family: Family, hops: HopRules, marks: Marks) -> dict[str, Table]:
    links, mask = hop_links(hops, family), hex(marks.hop_mask)
    flagged = f"-m connmark --mark {marks.hop_flag:#x}/{marks.hop_flag:#x}"
    masks = f"--nfmask {mask} --ctmask {mask}"
    astray = f"{flagged} -m conntrack --ctstate DNAT --ctdir ORIGINAL -j {_ASTRAY}"
    unmark = f"-j MARK --set-xmark 0x0/{mask}"
    restore, on_course, off_course, leave, source = [], [], [], [], []
    for link, own in links.items():
        from_here, leaving = f"-m conntrack --ctrepldst {own}", f"-o {link}"
        # Replies from the tunnel are marked too, for the check of their reverse path. This node's own ICMP
        # errors count as replies, and must not be: they would take the hop, to whoever has the client's
        # address there.
        restore += [
            f"{match} -j CONNMARK --restore-mark {masks}"
            for match in (f"{flagged} {from_here} --ctdir ORIGINAL", f"-i {link} {flagged} {from_here}")
        ]
        on_course += [
            f"{leaving} -p tcp -m tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu",
            f"{leaving} -j RETURN",
        ]
        off_course.append(f"! -o lo {from_here} --ctdir ORIGINAL -j DROP")
        leave += [
            # A probe is marked by its socket, and its answer needs the mark too.
            f"{leaving} -s {own} -j CONNMARK --save-mark {masks}",
            f"{leaving} {unmark}",
            f"{flagged} {from_here} {unmark}",
        ]
        translated = f"{leaving} -m conntrack --ctstate DNAT"
        source += [
            f"{translated} -j MARK --set-xmark 0x0/{marks.masquerade:#x}",
            f"{translated} -j SNAT --to-source {own} --random-fully",
        ]
    mangle = Table(
        {
            _MARK: restore,
            _MARK_AGAIN: restore,
            # Any other way would lead to a stranger that has the endpoint's address. The last rules hold
            # even if another program has overwritten the connection mark.
            _GUARD: [*on_course, astray, *off_course],
            _LOCAL: [astray],
            _ASTRAY: [f"-m connmark --mark {marks.of_hop(hop):#x}/{mask} -j DROP" for hop in hops.ids],
            _LEAVE: leave,
        },
        [
            # First, in case another program's rule ends the chain, and last, in case one overwrites the mark.
            *(Hook(built_in, _MARK) for built_in in ("PREROUTING", "OUTPUT")),
            *(Hook(built_in, _MARK_AGAIN, last=True) for built_in in ("PREROUTING", "OUTPUT")),
            Hook("INPUT", _LOCAL),
            Hook("POSTROUTING", _GUARD),
            # After others have saved the packet's mark as the flow's.
            Hook("POSTROUTING", _LEAVE, last=True),
        ],
    )
    made = {"mangle": mangle, "nat": Table({_SOURCE: source}, [Hook("POSTROUTING", _SOURCE, first=True)])}
    for name, more in far_guard.tables(family, hops.far, marks).items() if hops.far else ():
        made[name] = Table(made[name].chains | more.chains, made[name].hooks + more.hooks)
    return made | {"filter": _only_from_peers(family, hops)} if hops.own else made


def _only_from_peers(family: Family, hops: HopRules) -> Table:
    tunnel = f"-p udp -m udp --dport {HOP_PORT}"
    from_peers = [f"-s {peer} {tunnel} -j ACCEPT" for peer in hops.peers if family_of(peer) == family]
    filters = {
        # A pod's packet would leave with this node's address, and pass for one of the node's own.
        _FORWARD: [*from_peers, f"{tunnel} -m conntrack --ctstate NEW -j DROP"],
        _INPUT: [*from_peers, f"{tunnel} -j DROP"],
    }
    return Table(filters, [Hook("FORWARD", _FORWARD), Hook("INPUT", _INPUT)])
