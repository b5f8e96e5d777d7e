"""docs/power-cuts.md: a whole shop loses its power while its uplink is down."""

import json
import time
from functools import partial
from pathlib import Path

from edgeproxy.cluster.records import EndpointSlice
from edgeproxy.lab import objects
from edgeproxy.lab.pace import scaled
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal
from edgeproxy.runtime.config import CACHE_FILE
from edgeproxy.sources.cache.file import CacheFile, Header
from tests.cluster.cluster import NODES, SITES
from tests.cluster.machine import AGNHOST
from tests.lab.restarts.steady import Steady

GATEWAY, SOLD = "192.168.1.100", "database-a2"
STANDBYS = "app.kubernetes.io/name=edgeproxy-standby"
UPGRADE = "helm upgrade edgeproxy daemonset/chart -n kube-system --reuse-values --set"
PODS = {  # A plain kubelet starts no other kind of pod offline, so these are static.
    "checkout": ("a1", {"command": ["python3", "-c", Path(__file__).with_name("checkout.py").read_text()]}),
    "database": ("a2", {"args": ["serve-hostname", "--port=8080"]}),
}


def open_shop(cluster):
    for name, (node, program) in PODS.items():
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}}
        mounts, data = (
            [{"name": "data", "mountPath": "/data"}],
            {"path": f"/var/lib/{name}", "type": "DirectoryOrCreate"},
        )
        container = {"name": name, "image": AGNHOST, "volumeMounts": mounts, **program}
        pod["spec"] = {"containers": [container], "volumes": [{"name": "data", "hostPath": data}]}
        (cluster.machines[node].static_pods / f"{name}.json").write_text(json.dumps(pod))
    gateway = {"type": "LoadBalancer", "loadBalancerClass": "edgeproxy.io/gateway"}
    gateway["annotations"] = {"edgeproxy.io/gateway-addresses": f"shop={GATEWAY}"}
    for name, port, more in (("checkout", 80, gateway), ("database", 5432, {})):
        ports = objects.ports(port, targetPort=8080)[:1]
        cluster.api.apply(objects.service(name, scope="group", selector={"app": name}, ports=ports, **more))


def endpoints(cluster):
    """What the cloud believes: each pod's address, and whether it is ready."""
    slices = cluster.api.request("GET", "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices")
    found = (each for owner in slices["items"] for each in owner["endpoints"] or () if "targetRef" in each)
    return {each["targetRef"]["name"]: (each["addresses"][0], each["conditions"]["ready"]) for each in found}


def sandboxes(cluster, since):
    """When the CNI gave each of the shop's pods its network, if it has since then."""
    return {
        name: path.stat().st_mtime
        for name, (node, _) in PODS.items()
        for path in cluster.machines[node].disk.glob("lib/cni/results/lab-*")
        if path.stat().st_mtime > since and f"{name}-{node}" in path.read_text()
    }


def has_cached_both_pods(machine):
    cache = CacheFile(machine.disk / "lib/edgeproxy" / CACHE_FILE)
    _, records = cache.read(Header(machine.name, frozenset(), 0)) or (None, ())
    slices = (each for each in records if isinstance(each, EndpointSlice))
    return sum(each.ready for owner in slices for each in owner.endpoints if each.node) == len(PODS)


def standby_log(machine):
    newest = max(
        machine.disk.glob("log/pods/*_edgeproxy-standby-*/standby/*.log"), key=lambda p: p.stat().st_mtime
    )
    return newest.read_text()


def test_a_shop_comes_back_from_a_power_cut_with_its_uplink_down(cluster, reader):
    site, shop = cluster.sites["a"], [cluster.machines[name] for name in SITES["a"]]
    till = site.outsider("till")

    def sell(timeout=5):
        return ask(till, GATEWAY, 80, timeout=timeout).server

    reader.follow("install.md", "Put nodes in groups")
    open_shop(cluster)
    reader.type(
        "helm install edgeproxy daemonset/chart -n kube-system --set apiServers={$API_SERVER}"
        " --set proxy.gatewayCIDRs={192.168.1.96/28},maxSurge=3,standby.enabled=true"
    )
    wait_equal(lambda: sell(0.5), SOLD, 120)
    for machine in shop:
        cluster.ready_pod(STANDBYS, machine.name)
        cluster.until(partial(has_cached_both_pods, machine), "the cache")
        cluster.until(
            lambda machine=machine: "asleep: another" in standby_log(machine), "the standby to sleep"
        )
    before = endpoints(cluster)

    site.cut_uplink()
    for machine in shop:
        machine.power_off()
    till.ip("neigh flush all")
    powered_at = time.time()
    for machine in shop:
        machine.power_on()
    # The kubelet takes a minute to mount any volume, the standby's and the shop's alike.
    wait_equal(lambda: sell(0.3), SOLD, 120)
    sold_at, started_at = time.time(), max(sandboxes(cluster, powered_at).values())
    print(
        f"The pods started after {started_at - powered_at:.1f} s, and sold {sold_at - started_at:.1f} s later"
    )
    assert sold_at - started_at < scaled(10)
    for machine in shop:
        cluster.until(lambda machine=machine: "ready:" in standby_log(machine), "the standby to serve")

    with Steady(lambda: time.sleep(0.05) or sell()) as traffic:
        # The hard case: the cloud has both pods as not ready, and at their old addresses.
        given_up = {name: (address, False) for name, (address, _) in before.items()}
        cluster.until(lambda: endpoints(cluster) == given_up, "the cloud to give the shop up")
        site.restore_uplink()
        cluster.until(lambda: [ready for _, ready in endpoints(cluster).values()] == [True] * 2, "the slices")
        assert not set(before.values()) & set(endpoints(cluster).values()), "the pods were renumbered"
        for machine in shop:
            cluster.until(lambda machine=machine: "has taken over" in standby_log(machine), "the real agent")
            assert cluster.ask_agent(machine.name, "status")["source"]["connected"]

        reader.type(f"{UPGRADE} logs.level=debug")
        for name in NODES:
            cluster.until(
                lambda name=name: "level=debug" in str(cluster.pods(STANDBYS, name)), "a new standby"
            )
        reader.follow("power-cuts.md", "Turn it off")
        cluster.until(lambda: not cluster.pods(STANDBYS), "the standbys to go")
    print(f"Since the boot: {traffic.outcomes}")
    assert traffic.seen() == [{SOLD}]
    assert not [each for each in cluster.traces() if "standby" in each]
