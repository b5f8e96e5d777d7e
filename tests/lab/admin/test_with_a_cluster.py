"""What needs a real API server: health beside kube-proxy's, Events, and the kubectl plugin."""

import json
import os
import socket

from edgeproxy.lab import objects
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.admin.operating import command, get, metric, report, wait_ready

PATHS = ("/healthz", "/livez")


def test_health_is_kube_proxys(lab, api):
    node = lab.site("shop").node("a1")
    api.apply(objects.node(node, "shop"))
    api.start_kube_proxy(
        node, "nftables", "--healthz-bind-address=0.0.0.0:20256", "--metrics-bind-address=127.0.0.1:20249"
    )
    node.start_agent(*api.agent_flags)
    wait_ready(node)

    def codes():
        return [[get(node, path, port)[0] for path in PATHS] for port in (10256, 20256)]

    wait_equal(codes, [[200, 200]] * 2)
    for path in PATHS:
        ours, theirs = (json.loads(get(node, path, port)[1]) for port in (10256, 20256))
        assert ours.keys() == theirs.keys() - {"status"}
    taint = {"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}
    api.request("PATCH", "/api/v1/nodes/a1", {"spec": {"taints": [taint]}})
    wait_equal(codes, [[503, 200]] * 2)
    assert get(node, "/readyz")[0] == 200


def test_an_agent_that_cannot_reach_the_api_says_so_and_stays_alive(lab, api):
    node = lab.site("shop").node("a1")
    api.apply(objects.node(node, "shop"))
    node.site.cut_uplink()
    squatter = node.socket(socket.AF_INET, socket.SOCK_STREAM)
    squatter.bind(("127.0.0.1", 10249))
    squatter.listen()
    agent = node.start_agent(*api.agent_flags, "--no-dns", "--log-format=json")
    wait_for(lambda: "ApiUnreachable" in agent.output(), "the log to say why", seconds=60)
    assert [get(node, path)[0] for path in ("/livez", "/readyz")] == [200, 503]
    status = report(node, "status")
    assert {each["reason"] for each in status["problems"]} == {"ApiUnreachable", "PortTaken"}
    assert (status["ready"], status["source"]["age_seconds"]) == (False, None)
    doctor = command(node, "doctor")
    assert doctor.returncode == 1 and "172.30.0.2:6443" in doctor.stdout
    assert "no cluster state yet" in command(node, "services").stderr

    squatter.close()
    node.site.restore_uplink()
    wait_ready(node)
    wait_equal(lambda: metric(node, "source_connected"), 1)
    assert metric(node, "problems") is None
    assert all(json.loads(line)["message"] for line in agent.output().splitlines())


def test_a_mistake_becomes_one_event_and_a_laptop_sees_it_too(lab, api):
    node = lab.site("shop").node("a1")
    api.apply(objects.node(node, "shop"), objects.service("typo", "10.96.0.20", scope="gruop"))
    uid = api.find("/api/v1/namespaces/default/services/typo")["metadata"]["uid"]
    node.start_agent(*api.agent_flags)

    def events():
        return api.find(f"/api/v1/events?fieldSelector=source=edgeproxy,involvedObject.uid={uid}")["items"]

    wait_for(events, "an Event", seconds=60, every=0.2)
    api.apply(objects.endpoint_slice("typo", [node.pod("web")]))
    assert "'gruop' is not one of" in api.kubectl("describe", "service", "typo")
    plugin = ("env", f"KUBECONFIG=/nowhere{os.pathsep}{api.kubeconfig}", "kubectl", "edgeproxy")
    powerless = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    explained = json.loads(api.netns.run(*powerless, *plugin, "explain", "typo", "--node-name=a1", "-ojson"))
    assert "'gruop'" in explained["warnings"][0]
    assert (explained["service"]["kept"], explained["kernel_agrees"]) == (1, None)
    (event,) = events()
    assert (event["type"], event["reason"], event["source"]["host"]) == ("Warning", "UnreadableScope", "a1")
