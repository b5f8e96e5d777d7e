"""docs/install.md, typed on nodes that have no other proxy and no other DNS."""

import json
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from edgeproxy.lab.pace import scaled
from tests.cluster.cluster import AGENTS, NODES, restarts
from tests.cluster.machine import BUILT, KUBE_DNS, ROOT
from tests.cluster.stock import ANYWHERE, HOST_PORT, IN_GROUP, NODE_PORT
from tests.lab.admin.operating import metric, resolve
from tests.lab.deploy.manual import complaints

PAGE = "install.md"


def readiness_probes(machine):
    """How the kubelet's probes of the agent have ended so far."""
    metrics = machine.node.run("curl", "-sk", "--noproxy", "*", "https://127.0.0.1:10250/metrics/probes")
    samples = (each for family in text_string_to_metric_families(metrics) for each in family.samples)
    ours = {"container": "edgeproxy", "probe_type": "Readiness"}.items()
    counted = (each for each in samples if each.name == "prober_probe_total" and ours <= each.labels.items())
    return Counter({each.labels["result"]: each.value for each in counted})


def test_the_plain_manifest_serves_in_a_confined_pod_and_cleans_up(cluster, stock, reader):
    reader.follow(PAGE, "Without Helm")
    stock.wait_served(ANYWHERE)
    reader.follow(PAGE, "Put nodes in groups")
    stock.wait_served(IN_GROUP | {"b1": set(NODES)})

    a1, laptop = cluster.machines["a1"].node, cluster.sites["a"].outsider("laptop")
    assert stock.reached(laptop, a1.ip4, NODE_PORT) == {"a1", "a2"}
    for client in (laptop, stock.clients["a1"]):
        assert stock.reached(client, a1.ip4, HOST_PORT) == {"a1"}
    assert stock.reached(a1) == {"a1", "a2"}
    assert resolve(stock.clients["a1"], "example.com", KUBE_DNS) == ["192.0.2.1"]
    till = cluster.ready_pod("app=till", "a1")
    authority = "--cacert /var/run/secrets/kubernetes.io/serviceaccount/ca.crt"
    assert cluster.exec(till, "sh", "-c", f"curl -s {authority} https://10.96.0.1/livez") == "ok"

    agent = cluster.agent_on("a1")
    assert cluster.ask_agent("a1", "status")["backend"] == "nftables"
    assert cluster.ask_agent("a1", "explain", "stock")["kernel_agrees"]
    assert metric(a1, "ready") == 1
    # BPF, NET_RAW, NET_ADMIN and NET_BIND_SERVICE.
    assert "CapEff:\t0000008000003400" in cluster.exec(agent, "cat", "/proc/1/status")
    assert metric(a1, "dns_kernel_answers_total") > 0
    status, doctor = reader.follow_each("fleet.md", "Ask every agent")
    assert status in (ROOT / "docs/fleet.md").read_text()
    assert "conntrack on 3 nodes: a1, a2, b1" in doctor  # The plain manifest sets no sysctls.
    for forbidden in ("touch /tmp/file", "echo 1 >/proc/sys/net/ipv4/ip_forward"):
        with pytest.raises(RuntimeError, match="Read-only file system"):
            cluster.exec(agent, "sh", "-c", forbidden)
    with pytest.raises(RuntimeError, match="only for the agent's owner"):
        cluster.machines["a1"].task("exec --exec-id=stranger --user=1000", agent, "edgeproxy", "status")
    cluster.api.kubectl("annotate", "namespace", "kube-public", "edgeproxy.io/scope=gruop")
    events = "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name=kube-public"
    cluster.until(lambda: cluster.api.find(events)["items"], "the role to allow an Event")

    # A probe runs in the agent's cgroup, which on a busy node gets little CPU. A limit makes that repeatable.
    share = {"cpu": f"{scaled(10):.0f}m"}
    starved = {"name": "edgeproxy", "resources": {"requests": share, "limits": share}}
    name, patch = cluster.agent_on("b1")["metadata"]["name"], json.dumps({"spec": {"containers": [starved]}})
    reader.type(f"kubectl -n kube-system patch pod {name} --subresource resize --patch '{patch}'")
    b1 = cluster.machines["b1"]
    before = readiness_probes(b1)

    cluster.kill_agent("a1")
    assert stock.reached(stock.clients["a1"]) == {"a1", "a2"}
    cluster.machines["a2"].power_off()
    found = json.loads(
        reader.type(
            "kubectl edgeproxy status -A -l kubernetes.io/hostname=a2 -ojson --timeout 5 || [ $? = 3 ]"
        )
    )
    assert [each["reason"] for each in found["unasked"]] in (["unreachable"], ["timed-out"])
    cluster.machines["a2"].power_on()
    cluster.until(
        lambda: all(map(restarts, cluster.pods(node="a2") + cluster.pods(AGENTS, "a1"))), "restarts"
    )
    stock.find_client("a2")
    stock.wait_served({name: IN_GROUP[name] for name in ("a1", "a2")})

    cluster.until(lambda: (readiness_probes(b1) - before).total() >= 3, "three probes")
    assert set(readiness_probes(b1) - before) == {"successful"}
    (status,) = cluster.agent_on("b1")["status"]["containerStatuses"]
    assert status["resources"]["limits"]["cpu"] == share["cpu"]

    reader.follow(PAGE, "Uninstall without Helm")
    assert cluster.traces() == []


def test_an_upgrade_from_the_last_release_loses_nothing(cluster, stock, reader):
    """It starts from that release's own chart and image."""
    reader.clone = BUILT / "release"
    reader.type(
        "helm install edgeproxy daemonset/chart -n kube-system"
        " --set apiServers={$API_SERVER},image.tag=released"
    )
    reader.follow(PAGE, "Put nodes in groups")
    reader.type("kubectl label node b1 apps.kubeedge.io/belonging-to=factory")
    reader.type("kubectl -n kube-system rollout status daemonset/edgeproxy")
    stock.wait_served(IN_GROUP)

    reader.clone, reader.given["TAG"] = ROOT, "0.1.0"
    status, doctor = reader.follow_each("fleet.md", "Ask every agent")
    assert [line.split()[:4] for line in status.splitlines()[1:3]] == [
        ["factory", "1/1", "1", "current"],
        ["shop", "2/2", "2", "current"],
    ]
    assert [line.split()[:3] for line in doctor.splitlines()[1:3]] == [
        ["factory", "1/1", "-"],
        ["shop", "2/2", "-"],
    ]
    with stock.losing_nothing(reader, IN_GROUP):
        reader.follow(PAGE, "Upgrade")
        agents = [cluster.agent_on(node) for node in NODES]
    assert {(each["spec"]["containers"][0]["image"], restarts(each)) for each in agents} == {
        ("localhost/edgeproxy:0.1.0", 0)
    }
    for node in NODES:
        status = cluster.ask_agent(node, "status")
        assert (status["backend"], status["problems"]) == ("nftables", [])
    for name in (each["metadata"]["name"] for each in agents):
        log = cluster.api.kubectl("logs", "--namespace=kube-system", name)
        assert "took over" in log and "someone else changed" not in log
    stock.wait_served(IN_GROUP)

    reader.follow(PAGE, "Uninstall")
    assert cluster.traces() == []


def test_a_release_for_each_kind_of_node(cluster, stock, reader):
    """Each back end, a hop between two of them, and the node's sysctls, all from the confined pod."""
    a1, a2, b1 = (cluster.machines[name].node for name in NODES)
    a1.sysctl({"net.ipv4.ip_forward": 0})
    for here, there in ((a1, a2), (a2, a1)):
        here.ip(
            *(
                f"route replace {cidr} via {via}1"
                for cidr, via in zip(there.pod_cidrs, here.prefixes, strict=True)
            )
        )
        cluster.lab.router.ip(*(f"route delete {cidr}" for cidr in there.pod_cidrs))
    releases = {
        "a1": ("nftables", "proxy.podNetwork=unrouted,setSysctls=true"),
        "a2": ("iptables", "proxy.podNetwork=unrouted"),
        "b1": ("iptables-legacy", "proxy.podNetwork=routed,standby.enabled=true"),
    }
    reader.follow(PAGE, "Put nodes in groups")
    reader.type("kubectl label node b1 apps.kubeedge.io/belonging-to=factory")
    for node, (backend, settings) in releases.items():
        reader.type(
            f"kubectl label node {node} kind={node}; helm install {node} daemonset/chart -n kube-system --set"
            f" apiServers={{$API_SERVER}},nodeSelector.kind={node},proxy.backend={backend},{settings}"
        )
    stock.wait_served(IN_GROUP)
    for node, (backend, _) in releases.items():
        status = cluster.ask_agent(node, "status")
        assert (status["backend"], status["problems"]) == (backend, [])
    names = ("tcp_timeout_established", "tcp_timeout_close_wait", "tcp_be_liberal")
    command = ("sysctl", "--values", *(f"net.netfilter.nf_conntrack_{name}" for name in names))
    assert a1.run(*command).split() == ["86400", "3600", "1"]
    assert b1.run(*command).split() == ["432000", "60", "0"]
    assert complaints(cluster.exec(cluster.agent_on("a1"), "edgeproxy", "doctor")) == set()

    cluster.ready_pod("app.kubernetes.io/name=edgeproxy-standby", "b1")
    for node in releases:
        reader.type(f"helm upgrade {node} daemonset/chart -n kube-system --reuse-values --set cleanup=true")
    for node in releases:
        reader.type(f"kubectl -n kube-system rollout status daemonset/{node}-cleanup")
    assert cluster.traces() == []
