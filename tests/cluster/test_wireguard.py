"""docs/wireguard.md, typed on a cluster in which no pod can reach a pod of the other site."""

import re

from edgeproxy.lab.traffic import Flow
from tests.cluster.cluster import NODES, restarts
from tests.cluster.stock import ADDRESS, ANYWHERE
from tests.lab.deploy.manual import complaints

PAGE = "wireguard.md"

# Site b is behind a NAT with random ports. The router passes on nothing that is to or from a pod.
_ROUTER = """table inet nat {{
    chain postrouting {{
        type nat hook postrouting priority srcnat; iifname {b} oifname {a} masquerade fully-random
    }}
    chain forward {{
        type filter hook forward priority 0
        iifname {a} oifname {b} ct state new drop
        ip daddr 10.244.0.0/16 drop; ip6 daddr fd44::/16 drop
    }}
}}"""


def test_the_shipped_pod_carries_a_service_across_nat_through_an_upgrade(cluster, stock, reader):
    def path_from_b1():
        (rendezvous,) = cluster.ask_agent("b1", "status")["site"]["wireguard"]["rendezvous"]
        return rendezvous["path"]

    router, bridges = cluster.lab.router, {name: site.bridge for name, site in cluster.sites.items()}
    router.nft(_ROUTER.format(**bridges))
    reader.follow("install.md", "Put nodes in groups")
    reader.type("kubectl label node b1 apps.kubeedge.io/belonging-to=factory")
    reader.type("kubectl annotate service stock edgeproxy.io/scope=cluster")
    reader.type(
        "helm install edgeproxy daemonset/chart -n kube-system --set apiServers={$API_SERVER},maxSurge=3"
    )
    reader.given |= {"CLOUD_NODE": "a1", "CLOUD_ADDRESS": cluster.machines["a1"].node.ip4}
    reader.follow(PAGE, "Switch it on")
    stock.wait_served(ANYWHERE)
    assert path_from_b1() == "udp"
    for node in NODES:
        report = cluster.exec(cluster.agent_on(node), "edgeproxy", "doctor")
        assert "wireguard-ports" in report and complaints(report) <= {"conntrack"}, report

    # The image can make a certificate, and a new pod takes over the TCP port and the device.
    router.nft(f"add rule inet nat forward iifname {bridges['b']} udp dport 4795 drop")
    cluster.until(lambda: path_from_b1() == "tls", "the path over TLS")
    stock.wait_served({"b1": set(NODES)})
    flows = [Flow(stock.clients["b1"], ADDRESS, 80) for _ in range(20)]
    before = [flow.ask(10) for flow in flows]
    assert len({reply.server for reply in before}) > 1
    reader.type("kubectl -n kube-system rollout restart daemonset/edgeproxy")
    reader.type("kubectl -n kube-system rollout status daemonset/edgeproxy")
    assert [flow.ask(30) for flow in flows] == before
    assert [restarts(cluster.agent_on(node)) for node in NODES] == [0, 0, 0]
    for flow in flows:
        flow.socket.close()

    reader.follow("install.md", "Uninstall")
    # A private key stays, since the Node still names it.
    assert [re.sub(r"-\w{8}", "", each) for each in cluster.traces()] == [
        f"{node}: edgeproxy/wireguard.key" for node in NODES
    ]
