"""The traps of OpenYurt's YurtHub, against a stand-in for it."""

import pytest

from edgeproxy.runtime.config import SourceConfig
from tests.lab.sources.examples import change, small_cluster, wait_changed
from tests.lab.sources.stand_ins import HUB, YurtHub


@pytest.fixture
def timings():
    return {"cloud_check": 0.3}


def test_the_api_servers_service_leads_to_the_hub_as_under_kube_proxy(api, start_relay, start_feed):
    hub = start_relay(YurtHub, api, port=10261)
    small_cluster(api)
    feed = start_feed(api.netns, hub.source).wait_connected()
    path = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes"
    api.request("PATCH", path, {"metadata": {"annotations": {"touched": str(len(hub.requests) + id(hub))}}})
    change(api)
    wait_changed(feed)
    assert feed.views["kubernetes"] == [{HUB}]
    assert feed.store.slices["default", "kubernetes"].ports[0].port == 10268
    # The hub filters slices by pool for kube-proxy, so nothing else may be asked for in that name.
    only_that_one = "metadata.namespace=default,metadata.name=kubernetes"
    assert hub.user_agents == {("edgeproxy", ""), ("kube-proxy", only_that_one)}


def test_the_plain_port_gets_the_pods_token_and_a_denial_without_one_is_explained(
    api, start_relay, start_feed, tmp_path
):
    source = SourceConfig(api_servers=(start_relay(YurtHub, api, port=10261).url,), service_account=tmp_path)
    start_feed(api.netns, source).wait_problem("ApiDenied", "with no token YurtHub signs as the node")
    (tmp_path / "token").write_text(api.token)
    start_feed(api.netns, source).wait_connected()


@pytest.mark.parametrize("cached_agent", [False, True])
def test_yurthub_offline_changes_nothing_and_is_caught_up_with(api, start_relay, start_feed, cached_agent):
    hub = start_relay(YurtHub, api, port=10261)
    plurals = ("services", "namespaces", "nodes") if cached_agent else ("services",)
    hub.stale = {plural: api.request("GET", f"/api/v1/{plural}") for plural in plurals}
    small_cluster(api)
    first = start_feed(api.netns, hub.source, leader=True).wait_connected()
    assert first.feed.status().platform == "openyurt"
    hub.go_offline()
    first.wait_problem("ApiUnreachable", "the edge platform is offline")
    first.stop()
    feed = start_feed(api.netns, hub.source)
    feed.wait_problem("ApiUnreachable", "the edge platform is offline")
    change(api)
    assert feed.tables() == first.tables()
    hub.online = True
    wait_changed(feed)
