"""Other programs' marks and routing rules. wg-quick is the real one; the rest are what their sources write.

Each is a context manager for a node. The VPNs' tunnels lead nowhere, so what strays into one is lost.
"""

import itertools
from contextlib import ExitStack, contextmanager

_numbers = itertools.count()

# Values that programs give to whole packets.
MARKS = {
    "NetBird's own traffic": 0x1BD00,
    "NetBird's inbound traffic": 0x1BD10,
    "Cilium's encrypted traffic": 0x1E00,
    "Cilium's host traffic, with an identity": 0x12340C00,
    "wg-quick's, which has the masquerade bit": 0xCA6C,
    "Istio's": 0x1337,
    "mwan3's default": 0x3F00,
    "Calico's": 0xFFFF0000,
    "the hop's flag alone": 0x1000,
    "the release's refusal on iptables": 0xFFE,
    "the release's drop on iptables": 0xFFD,
    "every bit": 0xFFFFFFFF,
}


@contextmanager
def wg_quick(node):
    """A full tunnel, on wireguard-go where the kernel has no WireGuard."""
    key, peer = (node.run("wg", "genkey").strip() for _ in range(2))
    path = node.folder / f"wg{node.lab.folder.name[-6:]}{next(_numbers)}.conf"  # Its socket is in /run.
    path.touch(0o600)
    path.write_text(
        f"[Interface]\nPrivateKey = {key}\nAddress = 10.99.0.2/32, fd99::2/128\n"
        f"[Peer]\nPublicKey = {peer}\nAllowedIPs = 0.0.0.0/0, ::/0\n"
    )
    script = 'wg-quick "$@" >"$0.log" 2>&1 || { cat "$0.log"; exit 1; }'  # The daemon would hold a pipe open.
    node.run("sh", "-c", script, path, "up", path)
    try:
        yield
    finally:
        node.run("sh", "-c", script, path, "down", path)
        node.sysctl({"net.ipv4.conf.all.src_valid_mark": 0})


@contextmanager
def rules(node, *lines):
    def change(verb):
        for family in ("-4", "-6"):
            node.run("ip", family, "-batch", "-", stdin="".join(f"rule {verb} {line}\n" for line in lines))

    change("add")
    try:
        yield
    finally:
        change("delete")


@contextmanager
def dead_end(node, link, table, *routes):
    """A link that leads nowhere, with a table's default routes."""
    node.ip(
        f"link add {link} up type bridge",
        *(f"route add {everything} dev {link} table {table}" for everything in ("0.0.0.0/0", "::/0")),
        *(f"route replace {route} table {table}" for route in routes),
    )
    try:
        yield
    finally:
        node.ip(f"link delete {link}")


@contextmanager
def nftables(node, *chains):
    """Each chain as (hook, priority, rules)."""
    table = f"inet other{next(_numbers)}"
    body = "".join(
        f"chain c{index} {{ type {'route' if hook == 'output' else 'filter'} hook {hook} priority {priority};"
        f" {text}; }}; "
        for index, (hook, priority, text) in enumerate(chains)
    )
    node.nft(f"table {table} {{ {body} }}")
    try:
        yield table
    finally:
        node.nft(f"delete table {table}")


@contextmanager
def iptables(node, table, *lines):
    """In the flavour that the node's agent would use. Each line starts with -A or -I."""
    flavour = "legacy" if getattr(node, "backend", "") == "iptables-legacy" else "nft"

    def change(changes):
        for program in ("iptables", "ip6tables"):
            script = f"*{table}\n" + "\n".join(changes) + "\nCOMMIT\n"
            lock = f"XTABLES_LOCKFILE={node.folder}/xtables.lock"
            node.run("env", lock, f"{program}-{flavour}-restore", "--noflush", "--wait", stdin=script)

    change(lines)
    try:
        yield
    finally:
        change([f"-D{line[2:]}" for line in lines])


@contextmanager
def cilium(node):
    """Its proxy takes what is marked 0x200, and all that the host sends is marked 0xc00."""
    node.ip(*(f"route replace local {each} dev lo table 2004" for each in ("0.0.0.0/0", "::/0")))
    with (
        dead_end(node, "cilium_host", 2005),
        rules(node, "priority 9 fwmark 0x200/0xf00 table 2004", "priority 10 fwmark 0xa00/0xf00 table 2005"),
        iptables(node, "filter", "-I OUTPUT -j MARK --set-xmark 0xc00/0xf00"),
    ):
        yield


@contextmanager
def netbird(node):
    """With an exit node. It marks the flows that come from its peers, who are all on the LAN here."""
    with (
        dead_end(node, "wt0", 7120),
        rules(
            node,
            "priority 105 table main suppress_prefixlength 0",
            "priority 110 not fwmark 0x1bd00 table 7120",
        ),
        nftables(node, ("prerouting", -150, "iifname eth0 ct state new ct mark set 0x1bd10")),
    ):
        yield


@contextmanager
def tailscale(node):
    """With an exit node, and access to the local networks."""
    local = [f"{node.prefixes[0]}0/24", f"{node.prefixes[1]}/64"]
    local += [cidr for each in node.lab.nodes for cidr in each.pod_cidrs]
    own = "fwmark 0x80000/0xff0000"
    with (
        dead_end(node, "tailscale0", 52, *(f"throw {cidr}" for cidr in local)),
        rules(
            node,
            f"priority 5210 {own} table main",
            f"priority 5250 {own} unreachable",
            "priority 5270 table 52",
        ),
    ):
        yield


@contextmanager
def calico(node):
    """It keeps its verdicts in the upper half of the mark, from the raw table to the filter table."""
    verdict = "meta mark set meta mark | 0x10000"
    check = "ct status dnat meta mark & 0x10000 == 0 drop"
    with nftables(
        node,
        ("prerouting", -300, verdict),
        ("output", -300, verdict),
        ("forward", 0, check),
        ("output", 0, check),
    ):
        yield


@contextmanager
def istio(node):
    """Interception by TPROXY, as on a virtual machine that has joined the mesh."""
    node.ip(*(f"route replace local {each} dev lo table 133" for each in ("0.0.0.0/0", "::/0")))
    with rules(node, "fwmark 1337 table 133"):
        yield


@contextmanager
def mwan3(node):
    """It keeps each flow's uplink in 0x3f00 of the connection mark."""
    masks, unset = "--nfmask 0x3f00 --ctmask 0x3f00", "-m mark --mark 0x0/0x3f00"
    steps = (
        f"{unset} -j CONNMARK --restore-mark {masks}",
        f"{unset} -j MARK --set-xmark 0x100/0x3f00",
        f"-j CONNMARK --save-mark {masks}",
    )
    with (
        rules(
            node,
            "priority 2001 fwmark 0x100/0x3f00 table main",
            "priority 2062 fwmark 0x3e00/0x3f00 unreachable",
        ),
        iptables(
            node, "mangle", *(f"-A {chain} {step}" for chain in ("PREROUTING", "OUTPUT") for step in steps)
        ),
    ):
        yield


def saved_marks(node):
    """A script for traffic shaping, which copies whole marks to the flow and back."""
    restore = (f"-A {chain} -j CONNMARK --restore-mark" for chain in ("PREROUTING", "OUTPUT"))
    return iptables(node, "mangle", *restore, "-A POSTROUTING -j CONNMARK --save-mark")


def overwritten_marks(node):
    """A script that gives every packet one whole mark."""
    return iptables(
        node, "mangle", *(f"-A {chain} -j MARK --set-mark 0x20000" for chain in ("PREROUTING", "OUTPUT"))
    )


def docker(node):
    """It puts its masquerade first."""
    return iptables(node, "nat", "-I POSTROUTING -m conntrack --ctstate DNAT ! -o cni0 -j MASQUERADE")


PROGRAMS = {
    each.__name__: each
    for each in (
        wg_quick,
        cilium,
        netbird,
        tailscale,
        calico,
        istio,
        mwan3,
        saved_marks,
        overwritten_marks,
        docker,
    )
}


@contextmanager
def running(nodes, *programs):
    with ExitStack() as stack:
        for node, program in itertools.product(nodes, programs):
            stack.enter_context(program(node))
        yield
