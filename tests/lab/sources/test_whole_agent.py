"""The agent itself, with real packets and queries, while its source is out of reach."""

import json

import dns.message
import dns.query
import dns.rcode
from dns.exception import Timeout

from edgeproxy.lab import objects
from edgeproxy.lab.traffic import ask, who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.sources.cache.file import CacheFile, Header

WEB, DB = "10.96.0.20", "10.96.0.21"


def lookup(pod, service):
    query = dns.message.make_query(f"{service}.default.svc.cluster.local", "A")
    try:
        with pod.entered():
            reply = dns.query.udp(query, "169.254.96.16", timeout=1)
    except (Timeout, OSError):
        return None
    return {each.address for records in reply.answer for each in records} or dns.rcode.to_text(reply.rcode())


def wait_answer(client, address, name, seconds=30):
    wait_equal(lambda: ask(client, address, 80, timeout=0.3).server, name, seconds)


def wait_cached(node, slice_name):
    def cached():
        found = CacheFile(node.state_dir / "cache.db").read(Header(node.name, frozenset(), 0))
        return found and any(record.name == slice_name for record in found[1])

    wait_for(cached, "the cache")


def write_cni_result(pod, sandbox):
    folder = pod.lab.folder / f"{pod.node.name}-cni"
    folder.mkdir(exist_ok=True)
    result = {
        "kind": "cniCacheV1",
        "containerId": sandbox,
        "ifName": "eth0",
        "networkName": "pods",
        "cniArgs": [["K8S_POD_NAMESPACE", "default"], ["K8S_POD_NAME", pod.name]],
        "result": {"cniVersion": "1.0.0", "ips": [{"interface": 2, "address": f"{pod.ip4}/24"}]},
    }
    (folder / f"pods-{sandbox}-eth0").write_text(json.dumps(result))


def test_a_silent_cut_is_noticed_and_an_offline_reboot_with_swapped_pods_is_survived(lab, api):
    """kubernetes/kubernetes#76338, kubeedge/edgemesh#317, openyurtio/openyurt#880, coredns/coredns#3879"""
    shop = lab.site("shop")
    node, other = shop.node("a1"), shop.node("a2")
    far = lab.site("plant").node("b1").pod("far")
    client, web, db = node.pod("client", 2), node.pod("web", 3), node.pod("db", 4)
    watcher, spare = other.pod("watcher"), other.pod("spare")
    for pod in (web, db):
        write_cni_result(pod, f"before-{pod.name}")
    doomed = objects.service("doomed", "10.96.0.22")
    api.apply(
        objects.node(node, "shop"), objects.node(other, "shop"), objects.node(far.node, "plant"), doomed
    )
    api.apply(objects.service("web", WEB), objects.service("db", DB), objects.service("peers", "None"))
    api.apply(
        *(objects.endpoint_slice(*each) for each in (("web", [web, far]), ("db", [db]), ("peers", [db])))
    )
    node.start_agent(*api.agent_flags)
    steady = other.start_agent(*api.agent_flags)
    wait_answer(watcher, WEB, "web")
    wait_cached(node, "peers-v4")

    shop.cut_uplink()
    api.delete(doomed)
    api.apply(objects.endpoint_slice("web", [spare, far]))
    node.reboot()
    client, db, web = node.pod("client", 2), node.pod("db", 3), node.pod("web", 4)
    write_cni_result(web, "after-web")
    rebooted = node.start_agent(*api.agent_flags)
    wait_answer(client, WEB, "web")
    write_cni_result(db, "after-db")  # A pod that starts after the agent.
    wait_answer(client, DB, "db")
    assert who_answers(client, WEB, 80) == {"web"}
    wait_equal(lambda: lookup(client, "peers"), {db.ip4})
    assert lookup(client, "doomed") == {"10.96.0.22"}
    for agent in (rebooted, steady):
        wait_for(
            lambda agent=agent: "cannot reach the API server" in agent.output(), "the cut to be noticed", 40
        )
    assert lookup(watcher, "doomed") == {"10.96.0.22"}

    shop.restore_uplink()
    for pod in (client, watcher):
        wait_answer(pod, WEB, "spare")
        wait_equal(lambda pod=pod: lookup(pod, "doomed"), "NXDOMAIN", 30)
    api.apply(objects.service("later", "10.96.0.23"))
    wait_equal(lambda: lookup(watcher, "later"), {"10.96.0.23"})
