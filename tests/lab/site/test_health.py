"""With the uplink down, a group finds out for itself which nodes and endpoints are dead."""

import os
import signal
import time

import pytest

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import REFUSED, Flow, ask, who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.loss import lossy
from tests.lab.site.group import (
    Group,
    drop_input,
    links_of,
    peer_of,
    problems_of,
    reaches,
    site_of,
    unplugged,
)

pytestmark = pytest.mark.xdist_group("site-health")


@pytest.fixture(scope="module")
def shop():
    """`a` and `b` have agents. `bare` has none, and `shy` has none and drops every echo."""
    with Lab() as lab:
        group = Group(lab, "shop", "a b bare shy")
        group.a, group.b, group.bare, group.shy = group.nodes
        group.clients = [group.a.pod("client-a"), group.b.pod("client-b")]
        drop_input(group.shy, "icmp type echo-request")
        group.site.cut_uplink()
        group.start(group.a, group.b)
        for node in group.agents:
            wait_equal(lambda: peer_of(node, group.bare).health, "alive")  # noqa: B023
        yield group


def all_reach(shop, address, *servers, **options):
    for client in shop.clients:
        reaches(client, address, *servers, **options)


def wait_until_probed(pod):
    """By both agents, in both families. The kernel counts each withdrawn SYN as a failed attempt."""
    wait_for(lambda: int(pod.run("nstat", "-asz", "TcpAttemptFails").split()[2]) >= 4, "probes", every=0.1)


def test_a_dead_node_leaves_packets_and_dns_and_comes_back(shop):
    """kubeedge/edgemesh#498 and openyurtio/openyurt#303. The Services' own probes are off."""
    doomed, survivor = shop.bare.pod("doomed"), shop.a.pod("survivor")
    off = {"annotations": {names.PROBE: "false"}}
    service, headless = (
        shop.service(doomed, survivor, **off),
        shop.service(doomed, survivor, headless=True, **off),
    )
    only = shop.service(doomed, **off)
    reaches(shop.clients[0], only.ip4, doomed)
    with Flow(shop.clients[0], only.ip4, 80, "udp") as fixed_port:
        assert fixed_port.ask(5).server == "doomed"
        only.back(doomed, survivor)
        all_reach(shop, service.ip4, doomed, survivor)
        with unplugged(shop.bare):
            for client in shop.clients:
                wait_equal(lambda: headless.resolve(client), {survivor.ip4})  # noqa: B023
            all_reach(shop, service.ip4, survivor)
            all_reach(shop, service.ip6, survivor, protocol="udp")
            wait_equal(lambda: fixed_port.ask(0.3).server, "survivor")  # kubeedge/edgemesh#507
            assert peer_of(shop.a, shop.bare).health == "dead"
            assert "out of use" in problems_of(shop.a, "PeerUnreachable")["Node bare"]
    all_reach(shop, service.ip4, doomed, survivor)
    assert headless.resolve(shop.clients[1]) == {doomed.ip4, survivor.ip4}
    assert not problems_of(shop.a, "PeerUnreachable")


def test_dead_endpoints_go_and_the_application_sees_no_probe(shop):
    healthy, crashed, hung = shop.b.pod("healthy"), shop.bare.pod("crashed"), shop.a.pod("hung")
    watched = shop.bare.pod("watched")
    shop.service(watched)
    service = shop.service(healthy, crashed, hung)
    unprobed = shop.service(healthy, crashed, annotations={names.PROBE: "false"})
    all_reach(shop, service.ip4, healthy, crashed, hung)
    wait_until_probed(hung)
    shop.lab.servers.stop(crashed.server)
    drop_input(hung)
    all_reach(shop, service.ip4, healthy)
    all_reach(shop, service.ip6, healthy, protocol="udp")
    assert REFUSED in who_answers(shop.clients[0], unprobed.ip4, 80)
    crashed.serve()
    hung.nft("delete table inet firewall")
    all_reach(shop, service.ip4, healthy, crashed, hung)

    wait_until_probed(watched)
    assert not watched.server.seen
    assert len(shop.a.run("conntrack", "-L", "-d", watched.ip4).splitlines()) == 1


def test_silence_is_not_death_but_a_failed_neighbour_lookup_is(shop):
    guarded, behind, gone = shop.b.pod("guarded"), shop.shy.pod("behind"), shop.b.pod("gone")
    # A network policy that admits the clients, and none of the nodes.
    drop_input(guarded, f"ip saddr != {{ {', '.join(client.ip4 for client in shop.clients)} }}")
    gone.delete()
    service = shop.service(guarded, behind, gone)
    all_reach(shop, service.ip4, guarded, behind)
    assert peer_of(shop.a, shop.shy).health == "unknown"
    with unplugged(shop.shy):
        shop.a.ip(f"neigh flush to {shop.shy.ip4}")
        wait_equal(lambda: peer_of(shop.a, shop.shy).health, "dead")
        reaches(shop.clients[0], service.ip4, guarded)


def test_a_dead_tier_yields_and_health_never_widens_a_scope(shop):
    client, near, far = shop.clients[0], shop.a.pod("near"), shop.b.pod("far")
    shop.lab.servers.stop(near.server)
    tiered, narrow = shop.service(near, far, scope="node,group"), shop.service(near, far, scope="node")
    narrow_name = shop.service(near, far, scope="node", headless=True)
    reaches(client, tiered.ip4, far)
    wait_equal(lambda: narrow_name.resolve(client), {near.ip4})
    assert who_answers(client, narrow.ip4, 80) == {REFUSED}
    near.serve()
    assert ask(client, narrow.ip4, 80, timeout=5).server == "near"  # It was never taken out.
    reaches(client, tiered.ip4, near)


def test_a_successor_starts_from_its_predecessors_verdicts(shop):
    """Left to itself it would never find the endpoint dead, since it has never heard it answer."""
    healthy, hung = shop.b.pod("well"), shop.b.pod("frozen")
    service = shop.service(healthy, hung)
    reaches(shop.clients[0], service.ip4, healthy, hung)
    wait_until_probed(hung)
    drop_input(hung)
    reaches(shop.clients[0], service.ip4, healthy)
    old = shop.agents[shop.a]
    shop.start(shop.a)
    old.stop()
    assert who_answers(shop.clients[0], service.ip4, 80, timeout=5) == {"well"}


def test_neither_loss_nor_an_agents_own_pause_takes_anything_out(shop):
    """LOSS_SECONDS and LOSS_PERCENT make a longer trial of it."""
    seconds, percent = int(os.environ.get("LOSS_SECONDS", "6")), int(os.environ.get("LOSS_PERCENT", "30"))
    pod = shop.b.pod("lossy")
    name = shop.service(pod, shop.a.pod("sound"), headless=True)
    wait_until_probed(pod)
    logged = {node: len(each.output()) for node, each in shop.agents.items()}
    with lossy(shop.a, percent, towards=shop.b):
        os.kill(shop.agents[shop.b].pid, signal.SIGSTOP)
        try:
            began, sent = time.monotonic(), site_of(shop.a).probes_sent
            while (elapsed := time.monotonic() - began) < seconds:
                assert pod.ip4 in name.resolve(shop.clients[0])
                if elapsed > 4:  # Longer than a death takes.
                    os.kill(shop.agents[shop.b].pid, signal.SIGCONT)
                time.sleep(0.25)
        finally:
            os.kill(shop.agents[shop.b].pid, signal.SIGCONT)
        assert site_of(shop.a).probes_sent > sent
        assert "REACHABLE" in shop.a.run("ip", "neigh", "show", shop.b.ip4)
    for node, agent in shop.agents.items():
        assert "does not answer" not in agent.output()[logged[node] :]


def test_a_group_that_needs_no_relay_has_no_tunnel(shop):
    for node in shop.agents:
        assert not [name for name in links_of(node) if name.startswith("edgeproxy-")]
        assert "fwmark" not in node.run("ip", "rule")
    assert "hop" not in shop.a.run("nft", "list", "ruleset")


def test_endpoints_that_answer_outlast_the_clouds_verdict_after_an_outage(lab, api):
    shop = Group(lab, "shop", "a b", source=api)
    a, b = shop.nodes
    client, pods = a.pod("client"), [b.pod(name) for name in ("spared", "leaving", "broken", "unready")]
    spared, leaving, broken, unready = pods
    service = shop.service(spared, leaving, broken, scope="group")
    later = shop.service(spared, scope="group")
    shop.start(a)
    reaches(client, service.ip4, spared, leaving, broken)

    shop.site.cut_uplink()
    a.run("ss", "--kill", "dport", "=", ":6443")
    lab.servers.stop(broken.server)
    endpoints = [
        objects.endpoint(pod, ready=False, serving=False, terminating=pod is leaving) for pod in pods
    ]
    api.apply(objects.endpoint_slice(service.name, endpoints))
    later.back(unready)
    reaches(client, service.ip4, spared, leaving)
    shop.site.restore_uplink()

    def caught_up():
        assert ask(client, service.ip4, 80, timeout=5).server in ("spared", "leaving")
        return ask(client, later.ip4, 80, timeout=5).server == "unready"

    wait_for(caught_up, "the cloud's news", 60)
    reaches(client, service.ip4, spared)
    assert site_of(a).reprieved_endpoints == 1
    lab.servers.stop(spared.server)
    wait_equal(lambda: site_of(a).reprieved_endpoints, 0)
