"""An agent stops, and another starts later."""

from contextlib import ExitStack

import dns.message

from edgeproxy.lab.lookups import DNS_ADDRESS, lookup
from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import SILENT, Flow, ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.restarts.steady import Steady
from tests.lab.services.world import BRIEF, PATIENT, World


def test_a_restart_has_no_gap_and_moves_no_flow(world, backend):
    """kubernetes/kubernetes#122740"""
    pods = "local1 local2 remote1 remote2"
    spread, sticky = world.service(pods), world.service(pods, sessionAffinity="ClientIP")
    sources = [f"{world.pod.prefixes[0]}{number}" for number in range(100, 110)]
    world.pod.ip(*(f"address add {source}/24 dev eth0" for source in sources))
    agent = world.start(backend)

    def once(source, family=4):
        with Flow(world.pod, *sticky.vip("cluster", family), source=source) as flow:
            return flow.ask(PATIENT).server

    with ExitStack() as stack:
        flows = [stack.enter_context(spread.flow(world.pod, protocol=each)) for each in ("udp", "tcp") * 8]

        def placements():
            return [flow.ask(PATIENT).server for flow in flows], [*map(once, sources), once("", 6)]

        before = placements()
        traffic = stack.enter_context(Steady(lambda: ask(world.pod, spread.ip, 80, "udp", PATIENT).server))
        for end in ("stop", "kill"):
            getattr(agent, end)()
            traffic.go_on()
            agent = world.start(backend)
            traffic.go_on()
            assert placements() == before
    assert traffic.seen() == [set(pods.split())]


def test_what_changed_while_no_agent_ran_is_put_right(world, backend):
    """cilium/cilium#28094"""
    reused, deleted = world.service("remote1:gone remote2"), world.service("remote1")
    agent = world.start(backend)
    with deleted.flow(world.pod) as flow:
        assert flow.ask(PATIENT).server == "remote1"
        agent.stop()
        reused.back("remote1")
        world.source.delete(deleted.manifest)
        world.start(backend)
        reused.reaches(world.pod, "remote1")
        wait_equal(lambda: flow.ask(BRIEF).server, SILENT)


def test_a_client_that_began_before_the_agent_is_answered(world):
    """kubeedge/edgemesh#140 and #220"""
    service, resolv_conf = world.service("remote1"), world.lab.folder / "resolv.conf"
    resolv_conf.write_text("nameserver 172.30.0.2\n")
    query = dns.message.make_query(f"{service.name}.default.svc.cluster.local", "A").to_wire()
    with Flow(world.pod, DNS_ADDRESS, 53, "udp") as early:
        assert early.ask(BRIEF).server == SILENT
        world.start("nftables")
        early.socket.settimeout(PATIENT)
        early.socket.send(query)
        assert dns.message.from_wire(early.socket.recv(512)).answer[0][0].address == service.ip
    assert resolv_conf.read_text() == "nameserver 172.30.0.2\n"


def test_rules_stay_while_a_new_agent_waits_for_the_api(api):
    """kubernetes/kubernetes#75360, with the cache gone too."""
    with Lab(api.netns) as lab:
        world = World(lab, api)
        service = world.service("remote1")
        world.start("nftables").kill()
        world.node.state_dir.rename(lab.folder / "lost")
        world.node.site.cut_uplink()
        with Steady(lambda: ask(world.pod, service.ip, 80, timeout=PATIENT).server) as traffic:
            agent = world.node.start_agent(*api.agent_flags)
            wait_equal(lambda: lookup(world.pod, service.name, timeout=BRIEF), "SERVFAIL")
            traffic.go_on()
            world.node.site.restore_uplink()
            wait_for(lambda: "ready:" in agent.output(), "the agent to be ready")
            traffic.go_on()
        assert traffic.seen() == [{"remote1"}]
