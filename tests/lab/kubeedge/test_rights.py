"""Both of KubeEdge's authorization modes, with the chart's roles and without."""

import pytest

from edgeproxy.lab.network import CLOUD_ADDRESS
from tests.lab.kubeedge.asking import legacy_of
from tests.lab.kubeedge.cloud import CLOUDCORE, role_for
from tests.lab.sources.examples import NEW, OLD, slice_on, web

pytestmark = pytest.mark.xdist_group("kubeedge")

HTTPS, AS_NODE = "apiServers={https://127.0.0.1:10550}", "kubeedge.cloudHubAuthorization=true"


def agents_token(api, folder):
    """cloudcore sends a node only the accounts of its pods, and only while it is connected."""
    spec = {
        "nodeName": "here",
        "serviceAccountName": "edgeproxy",
        "containers": [{"name": "a", "image": "a"}],
    }
    metadata = {"name": "edgeproxy", "namespace": "kube-system"}
    api.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    (folder / "token").write_text(api.token_of("kube-system", "edgeproxy"))
    return folder / "token"


def assert_follows(api, feed):
    feed.wait(lambda: feed.feed.status().connected, "the agent to be let in", 90)
    assert feed.endpoints("kubernetes") == {CLOUD_ADDRESS}
    api.apply(*web(address=NEW))
    feed.wait_endpoints("web", {NEW})
    assert feed.reasons() == set()


def test_without_the_slice_role_endpoints_serve_until_it_is_granted(api, start_kubeedge, start_feed, caplog):
    """kubeedge/kubeedge#7303 and #4086"""
    api.apply(*web(), legacy_of(slice_on("web", here=NEW)))
    kubeedge = start_kubeedge()
    feed = start_feed(kubeedge).wait_connected()
    assert feed.endpoints("web") == {NEW}
    assert "lacks the right to watch endpointslices.discovery.k8s.io" in caplog.text
    assert ("watch", "endpointslices", "") not in kubeedge.requests
    api.install_chart()
    feed.wait_endpoints("web", {OLD})
    assert feed.views["web"] == [{NEW}, {OLD}] and not kubeedge.crashed


def test_as_the_node_each_missing_right_is_named_and_the_chart_grants_them(api, start_kubeedge, start_feed):
    api.install_chart(AS_NODE, without=["edgeproxy-nodes"])
    feed = start_feed(start_kubeedge(as_node=True))
    assert "cloudHubAuthorization" in feed.wait_problem("ApiDenied", "to list namespaces").message
    everything = ["namespaces", "nodes", "endpoints"]
    api.grant(*role_for("partial", "Group", "system:nodes", [("", everything, ["list"])]))
    feed.wait_problem("ApiDenied", "the right to watch")
    api.install_chart(AS_NODE)
    assert_follows(api, feed)


def test_a_refused_token_names_the_rights_that_cloudcore_lacks(api, start_kubeedge, start_feed, tmp_path):
    api.install_chart(HTTPS, without=["edgeproxy-cloudcore-authorization"])
    assert not api.allows(CLOUDCORE, "get", "", "serviceaccounts")
    feed = start_feed(start_kubeedge(checks_tokens=True), token_file=agents_token(api, tmp_path))
    feed.wait_problem("ApiDenied", "cloudcore needs get on serviceaccountaccesses")
    api.install_chart(HTTPS)
    assert_follows(api, feed)


@pytest.mark.parametrize("as_node", [False, True])
def test_with_tokens_the_charts_roles_are_enough(api, start_kubeedge, start_feed, tmp_path, as_node):
    api.install_chart(HTTPS, *[AS_NODE] * as_node)
    kubeedge = start_kubeedge(checks_tokens=True, as_node=as_node)
    assert_follows(api, start_feed(kubeedge, token_file=agents_token(api, tmp_path)))
