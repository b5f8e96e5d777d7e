"""Throughput on each of WireGuard's paths beside bare WireGuard, and what an idle node's keepalives cost."""

import json
import time
from contextlib import closing

from edgeproxy.lab import objects
from edgeproxy.lab.nat import NatSite
from edgeproxy.lab.network import POD_PORT, Lab
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_for
from perf import tls_port
from perf.traffic import IPERF_PORT, gigabits
from tests.lab.control_plane import ControlPlane
from tests.lab.site.group import site_of
from tests.lab.wireguard.world import PORT, World

_BARE_PORT = 51820
_IDLE_SECONDS = 120  # WireGuard renews its session once in that time.
_UPLINK = "tbf rate 20mbit burst 16k latency 50ms"
_PORTS = [{"name": name, "port": port} for name, port in (("iperf", IPERF_PORT), ("name", POD_PORT))]


def measure(results, quick):
    tls_port.measure(results)
    with closing(ControlPlane()) as api, Lab(api.netns) as lab:
        world = World(lab, api)
        shop, factory, kiosk, quiet, quiet_kiosk = (
            world.behind_nat(name, "nftables", random_ports=True)
            for name in ("shop", "factory", "kiosk", "quiet", "quiet-kiosk")
        )
        for node in (kiosk, quiet_kiosk):
            node.site.block("udp")
        in_cloud, in_factory = _service(api, world.cloud, "10.96.0.20"), _service(api, factory, "10.96.0.21")
        till = shop.pod("till")
        runs = {
            "bare": _bare(world),
            "direct": (till, in_cloud),
            "relayed": (till, in_factory),
            "tls": (kiosk.pod("screen"), in_cloud),
        }
        world.start()
        for client, address in runs.values():
            wait_for(lambda: ask(client, address, POD_PORT).client, f"a path from {client.name}", 60)  # noqa: B023
        # By then each node has also met its peers and found their MTU, which it does only once.
        wait_for(lambda: site_of(quiet_kiosk).wireguard.rendezvous[0].udp_blocked, "a try of UDP", 60, 0.5)
        idle = {"udp": quiet, "tls": quiet_kiosk}
        began = time.monotonic()
        for node in idle.values():
            _count_bytes(node.site)
        for _ in range(2 if quick else 15):
            for name, (client, address) in runs.items():
                results.add(1000 * gigabits(client, address, IPERF_PORT), "wireguard", name)
        for client, _ in (runs["bare"], runs["direct"]):
            client.node.run("tc", "qdisc", "add", "dev", "eth0", "root", *_UPLINK.split())
        for _ in range(1 if quick else 5):
            for name in ("bare", "direct"):
                results.add(1000 * gigabits(*runs[name], IPERF_PORT, seconds=3), "wireguard-uplink", name)
        ways = [site_of(node).wireguard.rendezvous[0].path for node in (shop, quiet, kiosk, quiet_kiosk)]
        assert ways == ["udp", "udp", "tls", "tls"], ways
        paths = {each.name: each.path for each in site_of(shop).wireguard.peers}
        assert (paths["cloud"], paths["factory"]) == ("direct", "relayed"), paths
        time.sleep(max(0, began + (30 if quick else _IDLE_SECONDS) - time.monotonic()))
        for name, node in idle.items():
            results.add(_bytes(node.site) / (time.monotonic() - began) * 86400 / 1e6, "wireguard-idle", name)


def _server(node):
    pod = node.pod(f"server@{node.name}")
    pod.start("iperf", "iperf3", "--server")
    return pod


def _service(api, node, address):
    api.apply(
        objects.service(node.name, address, ports=_PORTS),
        objects.endpoint_slice(node.name, [_server(node)], slice_ports=_PORTS),
    )
    return address


def _bare(world):
    """Two nodes with no agent, placed as the direct pair is, whose pods are routed through WireGuard."""
    near, far = NatSite(world.lab, "bare", random_ports=True).node("bare-near"), world.public.node("bare-far")
    keys = {node: node.run("wg", "genkey") for node in (near, far)}
    for node, peer in ((near, far), (far, near)):
        link, cidr = node.name, peer.pod_cidrs[0]
        if node.attempt("ip", "link", "add", link, "type", "wireguard").returncode:
            node.start("wireguard", "wireguard-go", "--foreground", link)
            wait_for(lambda: not node.attempt("wg", "show", link).returncode, "wireguard-go")  # noqa: B023
        settings = (
            f"[Interface]\nPrivateKey={keys[node]}ListenPort={_BARE_PORT}\n"
            f"[Peer]\nPublicKey={node.run('wg', 'pubkey', stdin=keys[peer])}AllowedIPs={cidr}\n"
            + f"Endpoint={far.ip4}:{_BARE_PORT}\n"
            * (node is near)
        )
        node.run("wg", "setconf", link, "/dev/stdin", stdin=settings)
        node.ip(f"link set {link} up", f"route add {cidr} dev {link}")
    return near.pod("bare-client"), _server(far).ip4


def _count_bytes(site):
    rules = "".join(f"th {end} {PORT} counter name idle accept;" for end in ("sport", "dport"))
    chain = f"chain forward {{ type filter hook forward priority -10; {rules} }};"
    site.router.nft(f"table inet perf {{ counter idle {{}}; {chain} }}")


def _bytes(site):
    listing = json.loads(site.router.run("nft", "--json", "list", "counter", "inet", "perf", "idle"))
    return listing["nftables"][-1]["counter"]["bytes"]


def rows(table):
    for what, name, target in (
        ("WireGuard, direct", "direct", 0.85),
        ("Relayed by a rendezvous", "relayed", None),
        ("Over TLS, to a rendezvous", "tls", None),
    ):
        ours = f"wireguard/{name}"
        table.compare(what, "Mbit/s", ours, "wireguard/bare", "bare WireGuard", times=target, paired=True)
    table.compare(
        "Direct, over an uplink of 20 Mbit/s",
        "Mbit/s",
        *(f"wireguard-uplink/{name}" for name in ("direct", "bare")),
        "bare WireGuard",
        times=0.85,
        paired=True,
    )
    table.alone("An idle node's keepalives, for each rendezvous", "MB a day", "wireguard-idle/udp", 5)
    table.alone("The same, over TLS", "MB a day", "wireguard-idle/tls", 5)
    table.alone("A rendezvous's memory for 1,200 nodes over TLS", "MiB", "tls-port/nodes", 64)
    table.alone("The same, for all the strangers that it admits", "MiB", "tls-port/strangers", 32)
