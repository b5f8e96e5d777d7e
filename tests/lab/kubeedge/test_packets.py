"""The whole agent, as a pod starts it on KubeEdge, with real packets."""

import signal
import socket

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.traffic import ask, who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab import release
from tests.lab.kubeedge.asking import in_group, laptop, recorded_nodes, wait_pushed
from tests.lab.sources.test_whole_agent import lookup, wait_answer, wait_cached

pytestmark = pytest.mark.xdist_group("kubeedge")

TILL = "10.96.0.20"
POD_VARIABLES = {"KUBERNETES_SERVICE_HOST": "", "KUBERNETES_SERVICE_PORT": ""}  # kubeedge/kubeedge#5432


@pytest.fixture
def till(api, lab, node):
    """One pod in this group and one in another."""
    far, near = lab.site("plant").node("b1").pod("far"), node.site.node("a2").pod("near")
    service = in_group("till")
    service["spec"]["clusterIP"] = TILL
    api.apply(objects.node(far.node, "plant"), objects.node(near.node, "shop"))
    api.apply(service, objects.endpoint_slice("till", [far, near]))


@pytest.mark.parametrize("role", [True, False])
def test_a_pod_reaches_the_api_server_by_its_cluster_ip(api, node, start_kubeedge, role):
    api.install_chart(without=[] if role else ["edgeproxy-cloudcore"])
    start_kubeedge()
    client = node.pod("client")
    node.start_agent(env=POD_VARIABLES)
    command = ("curl", "-s", "-m", "2", "--noproxy", "*", "--cacert", api.ca_file, "https://10.96.0.1/readyz")
    wait_equal(lambda: client.attempt(*command).stdout, "ok", 40)


def test_traffic_stays_in_the_group_and_moves_with_the_node(api, node, till, kubeedge):
    client = node.pod("client")
    node.start_agent(env=POD_VARIABLES)
    wait_answer(client, TILL, "near")
    assert who_answers(client, TILL, 80) == {"near"}
    api.apply(objects.node(node, "plant"))
    wait_answer(client, TILL, "far")
    assert who_answers(client, TILL, 80) == {"far"}


def test_an_upgrade_mends_what_the_first_release_left(api, lab, node, till, kubeedge):
    client = node.pod("client")
    node.start_agent(env=POD_VARIABLES | release.environment(lab))
    wait_cached(node, "till-v4")
    wait_pushed(kubeedge, objects.endpoint_slice("till", []))
    api.apply(objects.node(node, "plant"))
    wait_equal(lambda: recorded_nodes(api), {"here", "a2", "b1"})
    wait_equal(lambda: who_answers(client, TILL, 80) & {"near", "far"}, set())

    agent = node.start_agent(env=POD_VARIABLES)
    wait_for(lambda: "took over" in agent.output(), "the handover", 60)
    wait_answer(client, TILL, "far")
    assert laptop(api, "kubeedge", "prune").returncode == 0
    assert recorded_nodes(api) == {"here"}


def test_a_reboot_serves_before_it_connects(node, till, kubeedge):
    """superedge/superedge#456"""
    node.start_agent(env=POD_VARIABLES)
    wait_cached(node, "till-v4")
    kubeedge.close()
    node.reboot()
    client = node.pod("client")
    with node.entered(), socket.create_server(("127.0.0.1", 10550)) as silent:
        agent = node.start_agent(env=POD_VARIABLES)
        silent.settimeout(30)
        with silent.accept()[0]:
            agent.popen.send_signal(signal.SIGSTOP)
            assert ask(client, TILL, 80, timeout=5).server == "near"  # So the rules were there already.
            agent.popen.send_signal(signal.SIGCONT)
            wait_equal(lambda: lookup(client, "till"), {TILL})
