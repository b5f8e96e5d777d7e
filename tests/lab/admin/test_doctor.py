"""The doctor on a node with real faults, and its remedies as it words them."""

import json
import re
import socket

from edgeproxy.admin.local_socket import Question
from edgeproxy.admin.local_socket import ask as ask_agent
from edgeproxy.admin.reports import Explanation
from edgeproxy.lab import objects
from edgeproxy.lab.traffic import SILENT, ask, who_answers
from edgeproxy.lab.waiting import wait_equal
from tests.lab.admin.operating import command, report, wait_ready
from tests.lab.deploy.edgemesh import LEFTOVERS
from tests.lab.dns.upstream import Upstream
from tests.lab.site.group import Group, reaches


def faults(findings):
    return [each for each in findings["findings"] if each["result"] in ("warning", "error")]


def test_each_fault_is_found_before_there_is_an_agent(lab, manifests):
    site = lab.site("shop")
    node, twin = site.node("a1", routed=False), site.node("a2", routed=False)
    pods = [node.pod("one"), twin.pod("two")]
    manifests.apply(objects.node(node), objects.node(twin), objects.service("web", "10.96.0.20"))
    manifests.apply(objects.endpoint_slice("web", pods))
    node.sysctl({"net.ipv4.ip_forward": 0, "net.bridge.bridge-nf-call-iptables": 0})
    node.ip("route delete default")
    node.nft("table inet firewall { chain pass { type filter hook forward priority 0; policy drop; }; }")
    node.nft("table ip kube-proxy { chain services { }; }")
    node.run("sh", "-ec", LEFTOVERS)
    (resolv_conf := lab.folder / "looping.conf").write_text("nameserver 169.254.96.16\n")
    with node.socket(socket.AF_INET, socket.SOCK_DGRAM) as squatter:
        squatter.bind(("0.0.0.0", 253))
        flags = (
            *manifests.agent_flags,
            "--node-name=a1",
            f"--resolv-conf={resolv_conf}",
            "--state-dir",
            node.state_dir,
        )
        done = node.attempt("setpriv", "--bounding-set=-net_raw", "edgeproxy", "doctor", "-ojson", *flags)
    found = {each["check"]: each["message"] for each in faults(json.loads(done.stdout))}
    expected = {
        "permissions": "NET_RAW",
        "forwarding": "net.ipv4.ip_forward",
        "service-route": "10.96.0.20",
        "forward-policy": "inet firewall pass",
        "bridge-netfilter": "cni0",
        "kube-proxy": "nftables",
        "edgemesh": "EdgeMesh",
        "ports": "UDP port 253",
        "resolver": "a resolver loop",
        "group": "a1 is in no group",
        "pod-addresses": "172.17.0.2 on a1 and a2",
    }
    assert {check: words for check, words in expected.items() if words in found.get(check, "")} == expected
    assert done.returncode == 1 and found.keys() == expected.keys()


def test_the_remedies_mend_the_node(lab, manifests, request):
    node = lab.site("shop").node("a1")
    client, web = node.pod("client"), node.pod("web")
    manifests.apply(
        objects.node(node, "shop"), objects.service("web", "10.96.0.20"), objects.endpoint_slice("web", [web])
    )
    request.addfinalizer(Upstream(lab.router, "192.168.1.1").close)
    node.start_agent(*manifests.agent_flags, "--upstream=192.168.1.1")
    wait_ready(node)
    assert {each["result"] for each in report(node, "doctor")["findings"]} == {"ok"}

    node.sysctl({"net.ipv4.ip_forward": 0, "net.bridge.bridge-nf-call-iptables": 0})
    node.run("sh", "-ec", f"iptables-nft -P FORWARD DROP; iptables-legacy -P FORWARD DROP; {LEFTOVERS}")
    assert ask(client, "10.96.0.20", 80, timeout=0.3).server == SILENT
    found = faults(report(node, "doctor"))
    assert [each["check"] for each in found] == [
        "forwarding",
        "service-path",
        *["forward-policy"] * 2,
        "bridge-netfilter",
        "edgemesh",
    ]
    for finding in found[:1] + found[2:]:
        node.run("sh", "-ec", re.search("`(.*)`", finding["remedy"])[1])
    wait_equal(lambda: ask(client, "10.96.0.20", 80).server, "web")
    done = command(node, "doctor")
    assert done.returncode == 0 and {line.split()[0] for line in done.stdout.splitlines()} == {"ok"}


def test_explain_reads_the_kernel(lab, manifests):
    """The iptables back end looks for drift only every few seconds, which leaves time to see some."""
    node = lab.site("shop").node("a1")
    web = node.pod("web")
    manifests.apply(
        objects.node(node, "shop"), objects.service("web", "10.96.0.20"), objects.endpoint_slice("web", [web])
    )
    node.start_agent(*manifests.agent_flags, "--backend=iptables")
    wait_ready(node)

    def agrees_after(*change):
        node.run(*change)
        return ask_agent(node.state_dir, Question("explain", "default", "web"), Explanation).kernel_agrees

    assert agrees_after("true") is True
    wait_equal(lambda: agrees_after("iptables-nft", "-t", "nat", "-F"), False)
    wait_equal(lambda: agrees_after("true"), True, seconds=40)


def dockers_firewall(program, pod):
    """As Docker 28 guards a bridge and a container on it."""
    rules = (
        "-P FORWARD DROP",
        "-N DOCKER",
        "-N DOCKER-USER",
        "-I FORWARD -i cni0 -j ACCEPT",
        "-I FORWARD -o cni0 -j DOCKER",
        "-I FORWARD -o cni0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
        "-I FORWARD -j DOCKER-USER",
        "-A DOCKER ! -i cni0 -o cni0 -j DROP",
        f"-t raw -A PREROUTING -d {pod.ip4} ! -i cni0 -j DROP",
    )
    pod.node.run("sh", "-ec", "; ".join(f"{program} {rule}" for rule in rules))


def test_the_remedies_let_hops_through_other_firewalls(lab):
    group = Group(lab, "shop", "a b c", routed=False)
    pods = [node.pod(f"pod-{node.name}") for node in group.nodes]
    till = group.site.outsider("till")
    group.start()
    service = group.service(*pods, type="NodePort", ports=objects.ports(80, nodePort=30080))
    reaches(pods[0], service.ip4, *pods)

    def firewall_faults(node):
        return [
            each for each in faults(report(node, "doctor")) if each["check"] in ("forward-policy", "docker")
        ]

    for pod, program in zip(pods, ("iptables-nft", "iptables-nft", "iptables-legacy"), strict=True):
        dockers_firewall(program, pod)
    group.nodes[0].nft(
        "table inet wall { chain pass { type filter hook forward priority 0; policy drop; }; }"
    )
    assert ask(till, group.nodes[1].ip4, 30080, timeout=0.3).server == SILENT
    assert SILENT in who_answers(pods[1], service.ip4, 80, timeout=0.1)
    for node in group.nodes:
        found = firewall_faults(node)
        assert {each["check"] for each in found} == {"forward-policy", "docker"}
        for finding in found:
            remedy = re.search("`(.*)`", finding["remedy"])[1]
            if "inet wall pass" in finding["message"]:
                node.nft(f"table inet wall {{ chain pass {{ {remedy}; }}; }}")
            else:
                node.run("sh", "-ec", remedy)
        assert not firewall_faults(node)
    for pod in pods:
        reaches(pod, service.ip4, *pods)
        reaches(till, pod.node.ip4, *pods, port=30080)
