"""The pages on moving over, typed on a cluster that has kubeadm's kube-proxy and CoreDNS, or EdgeMesh."""

from edgeproxy.lab import objects
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.cluster.cluster import NODES
from tests.cluster.machine import AGNHOST, KUBE_DNS
from tests.cluster.stock import ANYWHERE, IN_GROUP
from tests.lab.admin.operating import metric, resolve
from tests.lab.deploy import edgemesh
from tests.lab.deploy.manual import complaints

PAGE = "migrate-kube-proxy.md"
KUBE_PROXY = "k8s-app=kube-proxy"


def kube_proxy_rules(node):
    rules = node.run("nft", "list", "ruleset")
    return [name for name in ("KUBE-SERVICES", "table ip kube-proxy") if name in rules]


def start_coredns(cluster, reader):
    """Once kube-proxy serves, since a CoreDNS that cannot reach the API server waits long to try again."""
    nodes = [machine.node for machine in cluster.machines.values()]
    cluster.until(lambda: all("10.96.0.1 " in each.run("nft", "list", "ruleset") for each in nodes), "rules")
    reader.type("kubectl -n kube-system scale deployment coredns --replicas 2")
    reader.type("kubectl -n kube-system rollout status deployment/coredns")


def test_from_kube_proxy_and_back_with_nothing_lost(cluster, stock, reader):
    def kube_proxies():
        return {pod["spec"]["nodeName"]: pod["metadata"]["uid"] for pod in cluster.pods(KUBE_PROXY)}

    a1, a2, b1 = (cluster.machines[name].node for name in NODES)
    cluster.add_kube_proxy("iptables")
    reader.type("kubectl -n kube-system rollout status daemonset/kube-proxy")
    cluster.add_kube_proxy("nftables")
    reader.type(f"kubectl -n kube-system delete pod -l {KUBE_PROXY} --field-selector spec.nodeName=a2")
    cluster.until(lambda: kube_proxy_rules(a2) == ["table ip kube-proxy"], "kube-proxy's other mode")
    start_coredns(cluster, reader)
    stock.wait_served(ANYWHERE)
    before = kube_proxies()

    with stock.losing_nothing(reader, ANYWHERE, links_may_stop=True):
        report = reader.follow(PAGE, "1. Start edgeproxy beside kube-proxy")
        assert {"agent", "kube-proxy"} <= complaints(report)
        reader.follow("install.md", "Put nodes in groups")
        stock.wait_served(ANYWHERE | {"a1": IN_GROUP["a1"]})
        reader.follow(PAGE, "2. Keep kube-proxy off those nodes")
        report = reader.follow(PAGE, "3. Remove kube-proxy's rules")
        assert "kube-proxy" not in complaints(report)
        wait_for(lambda: metric(a1, "ready") == 1, "the agent to take kube-proxy's port", every=0.3)
        # The pilot has touched no other node.
        assert kube_proxies() == {name: before[name] for name in ("a2", "b1")}
        assert list(map(kube_proxy_rules, (a1, a2, b1))) == [[], ["table ip kube-proxy"], ["KUBE-SERVICES"]]

        reader.type("kubectl label node b1 service-proxy=edgeproxy")
        reader.follow(PAGE, "More nodes")
        reader.follow(PAGE, "3. Remove kube-proxy's rules")
        assert kube_proxies() == {} and not any(map(kube_proxy_rules, (a1, a2, b1)))
        reader.follow(PAGE, "4. Stop CoreDNS")
        cluster.until(lambda: not cluster.pods("k8s-app=kube-dns"), "CoreDNS to stop")
        stock.wait_served(IN_GROUP | {"b1": set(NODES)})
        assert resolve(stock.clients["a1"], "example.com", KUBE_DNS) == ["192.0.2.1"]
        assert cluster.traces()

        reader.follow(PAGE, "The way back")
        reader.follow("install.md", "Uninstall")
    assert cluster.traces() == []
    stock.wait_served(ANYWHERE)


def test_beside_kube_proxy_only_scoped_services_change(cluster, stock, reader):
    cluster.add_kube_proxy("iptables")
    reader.follow("install.md", "Put nodes in groups")
    reader.type(
        "helm install edgeproxy daemonset/chart -n kube-system --set apiServers={$API_SERVER}"
        " --values daemonset/values/beside-kube-proxy.yaml --set setSysctls=true"
    )
    start_coredns(cluster, reader)
    assert complaints(cluster.exec(cluster.agent_on("a1"), "edgeproxy", "doctor")) == set()
    stock.wait_served(ANYWHERE)
    reader.type("kubectl annotate service stock edgeproxy.io/scope=group")
    stock.wait_served({name: IN_GROUP[name] for name in ("a1", "a2")})


def test_from_edgemesh_and_back(cluster, stock, reader):
    """EdgeMesh is a stand-in, and MetaServer is left out: the agent reads the API server itself."""

    def served_by_edgemesh(name):
        wait_equal(lambda: stock.reached(stock.clients[name]), {"edgemesh"}, 60)

    page, moved, resolver = "migrate-edgemesh.md", ("a1", "a2"), "169.254.96.16"
    labels = {"app": "edgemesh"}
    container = {"name": "agent", "image": AGNHOST, "command": ["python3", "-c", edgemesh.AGENT]}
    pod = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "containers": [container]}
    for machine in cluster.machines.values():
        machine.node.run("sh", "-ec", edgemesh.LEFTOVERS)
    reader.type("kubectl label node --all node-role.kubernetes.io/edge=")
    reader.follow("install.md", "Put nodes in groups")
    cluster.api.apply(
        objects.namespace("kubeedge"),
        {
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"namespace": "kubeedge", "name": "edgemesh-agent"},
            "spec": {
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        },
    )
    bystander = cluster.ready_pod("app=edgemesh", "b1")["metadata"]["uid"]
    reader.follow(page, "1. Install edgeproxy on no node yet")
    served_by_edgemesh("a1")
    reader.type(
        "helm upgrade edgeproxy daemonset/chart -n kube-system --reuse-values"
        " --set platform=kubernetes,apiServers={$API_SERVER}"
    )
    reader.follow(page, "2. Move a site")
    stock.wait_served({name: IN_GROUP[name] for name in moved}, resolver)
    assert "edgemesh" in complaints(reader.follow(page, "3. Remove what EdgeMesh left"))
    for name in moved:
        findings = cluster.ask_agent(name, "doctor")["findings"]
        (remedy,) = (each["remedy"] for each in findings if each["check"] == "edgemesh")
        cluster.exec(cluster.agent_on(name), "sh", "-ec", remedy.split("`")[1])
    stock.wait_served({name: IN_GROUP[name] for name in moved}, resolver)

    reader.follow("install.md", "Uninstall")
    assert [each for each in cluster.traces() if each.startswith(moved)] == []
    for name in moved:
        cluster.machines[name].node.run("sh", "-ec", edgemesh.LEFTOVERS)
    reader.follow(page, "The way back")
    reader.type("kubectl -n kubeedge rollout status daemonset/edgemesh-agent")
    for name in NODES:
        served_by_edgemesh(name)
    assert cluster.ready_pod("app=edgemesh", "b1")["metadata"]["uid"] == bystander
