"""WireGuard keys through MetaServer, in each of KubeEdge's authorization modes."""

import http.client
import json

import pytest
from msgspec import structs

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.runtime.config import SourceConfig
from tests.lab.kubeedge.cloud import SYNCS
from tests.lab.kubeedge.conftest import QUICK
from tests.lab.kubeedge.test_rights import AS_NODE, HTTPS, agents_token
from tests.lab.sources.running import source_of
from tests.lab.wireguard.keys import RunningDirectory, add_peer, made_up_key, published, wait_for_policy

pytestmark = pytest.mark.xdist_group("kubeedge")

ON = ("wireguard.mode=between-groups", "wireguard.rendezvous={cloud=192.0.2.1:4795}")
TIMINGS = structs.replace(QUICK, node_list=(1, 1))
FAR, NEW = made_up_key("far"), made_up_key("new")


def patch_status(node, name, patch):
    """As any program on the edge node can. Returns the reply's status and text."""
    connection = http.client.HTTPConnection("127.0.0.1", 10550, timeout=30)
    try:
        with node.entered():
            connection.connect()
        headers = {"Content-Type": "application/merge-patch+json"}
        connection.request("PATCH", f"/api/v1/nodes/{name}/status", json.dumps(patch), headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("as_node", "checks_tokens"),
    [(False, False), (True, True), *(pytest.param(x, not x, marks=pytest.mark.long) for x in (True, False))],
)
def test_keys_are_exchanged_and_no_other_node_is_watched(
    api, node, start_kubeedge, tmp_path, request, as_node, checks_tokens
):
    api.install_chart(*ON, *[AS_NODE] * as_node, *[HTTPS] * checks_tokens)
    api.apply(objects.node("cloud", "cloud"))
    far = add_peer(api, "far")
    kubeedge = start_kubeedge(as_node=as_node, checks_tokens=checks_tokens)
    wait_for_policy(api, api.cloudcore_token, "here")
    token = agents_token(api, tmp_path) if checks_tokens else None
    source = SourceConfig(api_servers=(kubeedge.url,), ca_file=api.ca_file, token_file=token)
    here = RunningDirectory(node, source, tmp_path / "here", wanted=["far"], timings=TIMINGS)
    request.addfinalizer(here.stop)
    cloud = RunningDirectory(api.netns, source_of(api), tmp_path / "cloud", "cloud")
    request.addfinalizer(cloud.stop)

    own, clouds = here.directory.own.public_key, cloud.directory.own.public_key
    here.wait(lambda: here.feed.status().connected, "the agent to be let in", 90)
    cloud.wait_keys(here=own, far=FAR)
    here.wait_keys(cloud=clouds, far=FAR)
    assert not here.reasons()

    if not checks_tokens:
        # By default the API server cannot tell which edge node asks. The policy still holds the first key.
        status, text = patch_status(node, "far", published("far", NEW, FAR))
        assert status == 200 if not as_node else "only its own key" in text
        accept = {"metadata": {"annotations": {names.WIREGUARD_ACCEPTED: NEW}}}
        assert "only an administrator" in patch_status(node, "here", accept)[1]
        assert "first key" in patch_status(node, "here", published("here", NEW))[1]
    api.request("PATCH", "/api/v1/nodes/far", published("far", NEW, FAR))
    here.wait_problem("WireGuardKeyChanged", NEW)
    assert here.keys()["far"] == cloud.keys()["far"] == FAR

    api.delete(far)
    here.wait_keys(cloud=clouds)
    records = api.request("GET", f"{SYNCS}/clusterobjectsyncs")["items"]
    watched = {each["spec"]["objectName"] for each in records}
    assert "here" in watched and not watched & {"cloud", "far"}
    assert not kubeedge.sessions_closed and not kubeedge.crashed
