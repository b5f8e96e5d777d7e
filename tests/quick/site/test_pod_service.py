"""When the site doubts a member, reports that, and gives the doubt up. Nothing is sent."""

from pathlib import Path

import pytest

from edgeproxy.cluster.records import Endpoint, EndpointSlice
from edgeproxy.host.boot import boot_id
from edgeproxy.runtime.config import Config, SourceConfig
from edgeproxy.runtime.context import State
from edgeproxy.scope.findings import MemberState, Origin
from edgeproxy.site.members import Identity, Member, Roster
from edgeproxy.site.pods.service import MemberPods
from edgeproxy.site.port import MemberPort
from edgeproxy.site.probes import KnownPods, PodMemory

A, B = (Member(Identity(name, at), f"192.168.1.{at}") for at, name in enumerate("ab", 1))


@pytest.mark.parametrize(
    ("manifests", "connected", "states"),
    [
        (None, True, ["silent", "silent", "silent"]),
        (None, False, ["doubted", "doubted", "doubted"]),
        (Path("/manifests"), True, ["doubted", "doubted", "silent"]),
    ],
)
def test_a_member_is_off_for_long_and_comes_back_with_no_agent(manifests, connected, states):
    context, now = State(Config("a", source=SourceConfig(manifests=manifests))), 0
    context.findings._clock = clock = lambda: now
    context.store.put(EndpointSlice("ns", "db", endpoints=(Endpoint("10.244.2.2", "b", pod="db"),)))
    port = MemberPort(context.problems, context.sockets)
    pods = MemberPods(context, context.findings, port, lambda _: [], lambda: connected, lambda: None, clock)
    pods.recall(PodMemory(boot_id(), members={"b": KnownPods()}))
    pods.follow(Roster("shop", A, {"b": B}))
    assert pods.state_of("b") == "believed"
    for liveness, state in zip(("dead", "alive", "alive"), states, strict=True):
        context.findings.set_members({"b": (MemberState(liveness), Origin.PROBES)})
        for _ in range(600 if liveness == "dead" else 50):
            now += 1
            pods._step()
        assert pods.state_of("b") == state
        reported = [each.reason for each in context.problems]
        assert reported == ["PodsUnconfirmed"] * (liveness == "alive" and state == "doubted")
