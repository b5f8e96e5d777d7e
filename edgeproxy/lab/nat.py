"""Sites behind NAT, and the public site that they can all reach.

    public site 203.0.113.0/24, 2001:db8::/64 ── the lab's router
                                                    │
                 site S's router, which masquerades both families as 198.18.S.2 and 2001:db8:S::2
                                                    └─ LAN 192.168.0.0/24, fd00::/64: nodes from .11

Every such site has the same LAN addresses, as shops do.
"""

from edgeproxy.lab.network import Lab, Site, new_router

_PUBLIC_PREFIXES = ("203.0.113.", "2001:db8::")
_LAN_PREFIXES = ("192.168.0.", "fd00::")
_BEFORE_REASSEMBLY = -450  # Conntrack joins fragments at priority -400.
_ETHERNET_MTU = 1500


def public_site(lab: Lab, name: str) -> Site:
    return Site(lab, name, _PUBLIC_PREFIXES)


class NatSite(Site):
    """With `random_ports`, each flow gets a new public port, so no hole can be punched.

    With `accepts_input`, the router has no firewall of its own. A packet that comes unasked then leaves a
    conntrack entry, which takes the public port from the flow that would have kept it.
    """

    def __init__(self, lab: Lab, name: str, random_ports: bool = False, accepts_input: bool = False) -> None:
        router = new_router(f"{name}-router", lab.folder)
        lab.namespaces.append(router)
        super().__init__(lab, name, _LAN_PREFIXES, router)
        self._uplink = f"wan{self.number}"  # The link has this name at both of its ends.
        self._public_prefixes = (f"198.18.{self.number}.", f"2001:db8:{self.number}::")
        self._public_number = 2
        lab.router.ip(
            f"link add {self._uplink} up type veth peer name {self._uplink} netns {router.id}",
            *self._addresses("add", 1),
        )
        router.ip(f"link set {self._uplink} up")
        self._dial()
        unasked = f"iifname {self._uplink} ct state != {{ established, related }} drop;"
        masquerade = f"oifname {self._uplink} masquerade {'fully-random' if random_ports else ''};"
        router.nft(
            "table inet router {"
            f" chain postrouting {{ type nat hook postrouting priority srcnat; {masquerade} }};"
            f" {_chain('forward', unasked)}"
            f" {_chain('input', '' if accepts_input else f'meta l4proto {{ tcp, udp }} {unasked}')} }}"
        )

    def next_node_number(self) -> int:
        return 11 + sum(node.site is self for node in self.lab.nodes)

    def public_address(self, family: int = 4) -> str:
        return f"{self._public_prefixes[family == 6]}{self._public_number}"

    def change_address(self) -> None:
        """As when a modem dials again: the NAT has a new public address, and has forgotten every flow."""
        self.router.ip(*self._addresses("delete", self._public_number))
        self.router.run("conntrack", "--flush")  # The kernel does that too, but in its own time.
        self._public_number += 1
        self._dial()

    def block(self, *protocols: str) -> None:
        """Silently drop just these, of "udp" and "tcp", on the uplink. With none, drop nothing again."""
        ways = [(way, protocol) for way in ("iifname", "oifname") for protocol in protocols]
        rules = "".join(f"{way} {self._uplink} meta l4proto {protocol} drop;" for way, protocol in ways)
        self.router.nft(_replace_table("blocked", _chain("forward", rules)))

    def narrow_uplink(self, mtu: int = 1400, icmp: bool = True) -> None:
        """Give the uplink this MTU, and drop every fragment. Without `icmp`, no sender is told of it."""
        arriving = f"iifname {self._uplink}"
        fragments = f"{arriving} ip frag-off & 0x3fff != 0 drop; {arriving} exthdr frag exists drop;"
        too_big = "icmp type destination-unreachable icmp code 4 drop; icmpv6 type packet-too-big drop;"
        chains = _chain("prerouting", fragments, _BEFORE_REASSEMBLY) + _chain(
            "output", "" if icmp else too_big
        )
        for end in (self.router, self.lab.router):
            end.ip(f"link set {self._uplink} mtu {mtu}")
            end.nft(_replace_table(f"narrow-{self._uplink}", chains))

    def widen_uplink(self) -> None:
        for end in (self.router, self.lab.router):
            end.ip(f"link set {self._uplink} mtu {_ETHERNET_MTU}")
            end.nft(_replace_table(f"narrow-{self._uplink}", ""))

    def uplink_bytes(self) -> int:
        """All that has crossed the uplink, both ways, with Ethernet's headers."""
        lines = self.router.run("cat", "/proc/net/dev").splitlines()
        counts = next(line.split() for line in lines if line.split()[0] == f"{self._uplink}:")
        return int(counts[1]) + int(counts[9])

    def _dial(self) -> None:
        self.router.ip(
            *self._addresses("add", self._public_number),
            *(f"route replace default via {prefix}1 dev {self._uplink}" for prefix in self._public_prefixes),
        )

    def _addresses(self, verb: str, number: int) -> list[str]:
        v4, v6 = self._public_prefixes
        addresses = (f"{v4}{number}/24", f"{v6}{number}/64 nodad")
        return [f"address {verb} {each} dev {self._uplink}" for each in addresses]


def _chain(hook: str, rules: str, priority: int = 0) -> str:
    return f"chain {hook} {{ type filter hook {hook} priority {priority}; {rules} }};"


def _replace_table(name: str, chains: str) -> str:
    return f"table inet {name}; delete table inet {name}; table inet {name} {{ {chains} }}"
