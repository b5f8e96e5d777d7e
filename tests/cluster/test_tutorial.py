"""docs/tutorial.md, then a gateway, and then the uninstall of a release that has a hub."""

from edgeproxy.lab import objects
from edgeproxy.lab.traffic import who_answers
from edgeproxy.lab.waiting import wait_equal
from tests.cluster.cluster import NODES, is_ready
from tests.cluster.machine import ROOT
from tests.lab.deploy.manual import commands_under

PAGE = "tutorial.md"
HUB = "app.kubernetes.io/name=edgeproxy-hub"
GATEWAY = "192.168.1.100"


def shown(printed):
    """Whether the page shows this table, but for its ages."""
    page = [line.split() for line in (ROOT / "docs" / PAGE).read_text().splitlines()]
    rows = [line.split()[:-1] for line in printed.splitlines()[1:]]
    return rows and all(row in (line[:-1] for line in page) for row in rows)


def test_the_tutorial_a_gateway_and_the_uninstall(cluster, reader):
    def called(client, url):
        """Who answers, or with which status curl fails."""
        script = f"for i in $(seq 30); do curl -s --max-time 30 {url} || echo -n $?; echo; done"
        return set(cluster.api.kubectl("exec", client, "--", "sh", "-c", script).split())

    def named(app, nodes):
        return {pod["metadata"]["name"] for node in nodes for pod in cluster.pods(f"app={app}", node)}

    def hub_logs():
        return cluster.api.kubectl("logs", "--namespace=kube-system", f"--selector={HUB}", "--tail=-1")

    parks = {"client-a": ("a1", "a2"), "client-b": ("b1",)}
    reader.follow("install.md", "Install the chart")
    reader.type(commands_under(PAGE, "Start the hub")[0])
    cluster.until(
        lambda: [each["status"]["phase"] for each in cluster.pods(HUB)] == ["Running"] * 2, "the hub"
    )
    cluster.until(
        lambda: sorted(map(is_ready, cluster.pods(HUB))) == [False, True], "only a standby to be ready"
    )
    cluster.until(lambda: "apply the CRDs" in hub_logs(), "the hub to miss its CRDs")
    reader.follow(PAGE, "Start the hub")
    cluster.until(lambda: list(map(is_ready, cluster.pods(HUB))) == [True, True], "the hub")
    assert shown(reader.follow(PAGE, "Make the groups"))
    assert shown(reader.follow(PAGE, "Deploy to both"))
    first_ready = min(
        each["lastTransitionTime"]
        for pod in cluster.pods("app=web,edgeproxy.io/target-group=park-a")
        for each in pod["status"]["conditions"]
        if each["type"] == "Ready"
    )
    held_back = cluster.api.find("/apis/apps/v1/namespaces/default/deployments/web-park-b")
    assert held_back["metadata"]["creationTimestamp"] >= first_ready
    *_, web, db, drawing = reader.follow_each(PAGE, "Call it by name")
    assert web.startswith("web-park-a-") and db == "db-park-b-0"
    assert drawing in (ROOT / "docs" / PAGE).read_text()
    assert [len(named("web", nodes)) for nodes in parks.values()] == [2, 1]
    for client, nodes in parks.items():
        assert called(client, "web") == named("web", nodes)
        assert called(client, "db-0.db:8080") == {f"db-park-{client[-1]}-0"}

    assert {reader.follow(PAGE, "Deploy by city, keep traffic by park")} == named("signs", ["b1"])
    reader.type("sed 's/replicas: 2/replicas: 1/' docs/tutorial/city.yaml | kubectl apply -f -")
    cluster.until(lambda: len(named("signs", NODES)) == 1, "one replica")
    (unserved,) = (client for client, nodes in parks.items() if not named("signs", nodes))
    message = f"no ready replica in park-{unserved[-1]}"
    cluster.until(lambda: message in cluster.api.kubectl("get", "edgeapplications"), message)
    assert called(unserved, "signs") == {"7"}  # Refused.

    reader.type(
        "helm upgrade edgeproxy daemonset/chart -n kube-system --reuse-values"
        " --set proxy.gatewayCIDRs={192.168.1.96/28},maxSurge=3"
    )
    vip = {"type": "LoadBalancer", "loadBalancerClass": "edgeproxy.io/gateway", "selector": {"app": "web"}}
    addresses = {"edgeproxy.io/gateway-addresses": f"park-a={GATEWAY}"}
    cluster.api.apply(
        objects.service("vip", annotations=addresses, ports=objects.ports(80, targetPort=8080), **vip)
    )
    laptop = cluster.sites["a"].outsider("laptop")
    wait_equal(lambda: who_answers(laptop, GATEWAY, 80), named("web", parks["client-a"]), 90)
    cluster.until(lambda: GATEWAY in cluster.api.kubectl("get", "service", "vip"), "the gateway's status")
    assert "Traceback" not in hub_logs() and "forbidden" not in hub_logs()

    reader.follow(PAGE, "Clean up")
    cluster.until(lambda: not any(named(app, NODES) for app in ("web", "db", "signs")), "the pods to go")
    # Nothing serves in the agents' place, so the API server's ClusterIP goes with them.
    reader.follow("install.md", "Uninstall")
    assert cluster.api.find("/api/v1/namespaces/default/services/vip")["status"] == {"loadBalancer": {}}
    assert cluster.traces() == []
    assert not any(GATEWAY in each.node.run("ip", "address") for each in cluster.machines.values())
    cluster.until(lambda: not cluster.pods(), "every pod to go")
    kinds = "deployments,daemonsets,jobs,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
    assert "edgeproxy" not in cluster.api.kubectl("get", kinds, "--all-namespaces", "--output=name")
