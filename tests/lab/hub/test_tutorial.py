"""docs/tutorial.md, on the real API server, controller manager and scheduler, with real agents."""

import dns.exception
import dns.message
import dns.query
import pytest

from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import REFUSED, who_answers
from tests.lab.hub.cloud import ROOT, Cloud, until, until_equal
from tests.lab.hub.kubelet import Kubelets
from tests.quick.hub.samples import application

TUTORIAL = ROOT / "docs/tutorial"
CONTROLLERS = "deployment,replicaset,statefulset,endpointslice,garbagecollector"


@pytest.fixture
def cloud():
    cloud = Cloud()
    yield cloud
    print(cloud.hub and cloud.hub.output())
    cloud.close()


@pytest.fixture
def lab(cloud):
    with Lab(cloud.netns) as lab:
        yield lab


def reached(client, name, port):
    """Who answers when this pod calls that name."""
    query = dns.message.make_query(f"{name}.default.svc.cluster.local", "A")
    try:
        with client.entered():
            answer = dns.query.udp(query, "169.254.96.16", timeout=1).answer
    except (dns.exception.Timeout, OSError):
        return None
    addresses = [each.address for records in answer for each in records]
    return {server for address in addresses for server in who_answers(client, address, port)}


def test_a_pod_in_each_group_reaches_only_its_own_replicas_by_name(cloud, lab):
    def eventually(observe, expected):
        until_equal(lambda: kubelets.sync() or observe(), expected)

    def row(plural, name, columns):
        return next(each[1 : columns + 1] for each in cloud.table(plural) if each[0] == name)

    def status(name):
        return cloud.status(application(name=name))

    # The hub comes before its CRDs, as it may when both are applied at once.
    hub = cloud.start_hub()
    until(lambda: "apply the CRDs" in hub.output(), "the hub to miss its CRDs")
    cloud.install_crds()
    cloud.start_controller_manager(CONTROLLERS)
    park_a, park_b = lab.site("park-a"), lab.site("park-b")
    kubelets = Kubelets(cloud, [park_a.node("a1"), park_a.node("a2"), park_b.node("b1")])
    for node in lab.nodes:
        kubelets.register(node.name, {"example.com/park": node.name[0], "example.com/city": "lyon"})
        node.start_agent(*cloud.agent_flags)

    cloud.kubectl("apply", *(f"--filename={TUTORIAL / name}.yaml" for name in ("groups", "shop", "clients")))
    until(lambda: status("shop").get("waitingFor", "").startswith("park-a"), "park-b to be held back")
    assert cloud.find("/apis/apps/v1/namespaces/default/deployments/web-park-b") is None
    # Only now, so that park-a's pods could not start, and end the wait before it was seen.
    flags = (f"--kubeconfig={cloud.kubeconfig}", "--leader-elect=false", "--secure-port=0")
    cloud.netns.start("scheduler", "kube-scheduler", *flags)
    eventually(lambda: status("shop").get("phase"), "Available")
    assert row("nodegroups", "park-a", 2) == ["2/2", "Available"]
    assert row("edgeapplications", "shop", 3) == ["6/6", "2/2", "Available"]
    eventually(lambda: kubelets.named("client"), {"client-a", "client-b"})
    clients = {park: kubelets.pods[f"client-{park}"] for park in "ab"}
    for park, replicas in (("a", 2), ("b", 1)):
        own = kubelets.named(f"web-park-{park}-")
        assert len(own) == replicas
        eventually(lambda park=park: reached(clients[park], "web", 80), own)
        eventually(lambda park=park: reached(clients[park], "db-0.db", 8080), {f"db-park-{park}-0"})
    drawing = cloud.group_command("show", "park-a").stdout
    print(drawing, cloud.kubectl("get", "nodegroups,edgeapplications"))
    assert drawing in (ROOT / "docs/tutorial.md").read_text()

    # By city: the scheduler puts one replica in each park, and traffic still stays in the park.
    cloud.kubectl("apply", "-f", TUTORIAL / "city.yaml")
    eventually(
        lambda: (status("signs").get("phase"), status("signs").get("unservedGroups")), ("Available", None)
    )
    for park, client in clients.items():
        own = {name for name in kubelets.named("signs") if kubelets.pods[name].node.name[0] == park}
        assert len(own) == 1
        eventually(lambda client=client: reached(client, "signs", 80), own)
    fewer = '[{"op":"replace","path":"/spec/workloadScope/targetNodeLabels/0/overriders/replicas","value":1}]'
    cloud.kubectl("patch", "edgeapplication", "signs", "--type=json", f"--patch={fewer}")
    eventually(lambda: len(kubelets.named("signs")), 1)
    (left,) = {"a", "b"} - {kubelets.pods[name].node.name[0] for name in kubelets.named("signs")}
    eventually(lambda: status("signs").get("message"), f"no ready replica in park-{left}")
    eventually(lambda: reached(clients[left], "signs", 80), {REFUSED})

    cloud.kubectl("delete", "-f", TUTORIAL / "shop.yaml", "-f", TUTORIAL / "city.yaml")
    eventually(lambda: set(kubelets.pods), {"client-a", "client-b"})
    assert [each for each in cloud.hub_requests() if each[2] == 403] == []
