"""The ways of connecting."""

import base64
import json
import ssl
import sys
from pathlib import Path

import pytest
import uvloop

from edgeproxy.lab import objects
from edgeproxy.lab.network import CLOUD_ADDRESS
from edgeproxy.runtime.config import Config, SourceConfig
from edgeproxy.runtime.context import State
from edgeproxy.runtime.errors import FatalError
from edgeproxy.sources.feed import read_once
from tests.lab.control_plane import API_PORT, API_URL
from tests.lab.sources.examples import OLD, small_cluster
from tests.lab.sources.relay import Relay
from tests.lab.sources.running import source_of


@pytest.fixture
def service_account(api, tmp_path):
    (tmp_path / "token").write_text(api.token)
    (tmp_path / "ca.crt").write_text(api.ca_file.read_text())
    return tmp_path


def once(api, source):
    context = State(Config("here", source=source))
    with api.netns.entered():
        uvloop.run(read_once(context))
    return context.store


def write_kubeconfig(path, cluster, user):
    content = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "agent", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "agent"}}],
        "current-context": "lab",
    }
    path.write_text(json.dumps(content))
    return SourceConfig(kubeconfig=path)


def test_read_once_has_every_node(api):
    small_cluster(api)
    api.apply(objects.node("far", "plant"))
    store = once(api, source_of(api))
    assert store.synced and store.node("far") and store.slices_of(("default", "web"))


@pytest.mark.parametrize(
    ("server", "files", "cause"),
    [
        ("https://127.0.0.1:1", {}, "https://127.0.0.1:1: cannot reach the API server: connection refused"),
        (API_URL, {"ca_file": None}, "its certificate is refused"),
        (API_URL, {"token_file": None}, "answers 403"),
        (API_URL, {"ca_file": Path(__file__)}, "holds no readable CA certificate"),
    ],
)
def test_read_once_says_why_it_cannot(api, server, files, cause):
    with pytest.raises(FatalError, match=cause):
        once(api, source_of(api, server, **files))


def test_in_cluster(api, service_account, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", CLOUD_ADDRESS)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(API_PORT))
    assert once(api, SourceConfig(service_account=service_account)).synced


def test_a_pods_own_files_serve_an_https_server_but_never_a_plain_one(api, service_account, relay):
    assert once(api, SourceConfig(api_servers=(API_URL,), service_account=service_account)).synced
    with pytest.raises(FatalError, match="anonymous"):
        once(api, SourceConfig(api_servers=(relay.url,), service_account=service_account))


def test_a_kubeconfig_plugin_is_asked_again_after_a_401(api, start_feed, tmp_path):
    small_cluster(api)
    issued = tmp_path / "issued"
    version = "client.authentication.k8s.io/v1"

    def issue(token):
        issued.write_text(
            json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}})
        )

    issue("expired")
    cluster = {
        "server": API_URL,
        "certificate-authority-data": base64.b64encode(api.ca_file.read_bytes()).decode(),
    }
    user = {"exec": {"apiVersion": version, "command": "cat", "args": [str(issued)]}}
    feed = start_feed(api.netns, write_kubeconfig(tmp_path / "kubeconfig", cluster, user))
    feed.wait_problem("ApiDenied")
    issue(api.token)
    feed.wait_connected().wait_endpoints("web", {OLD})


def test_a_kubeconfig_with_a_client_certificate_in_files_beside_it(api, start_relay, tmp_path):
    def as_administrator(request):
        request.headers["Authorization"] = f"Bearer {api.token}"
        request.forward()

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=api.ca_file)
    tls.load_cert_chain(api.ca_file, api.folder / "tls.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    relay = start_relay(Relay, api, tls=tls)
    relay.rule = as_administrator
    for name in ("tls.crt", "tls.key"):
        (tmp_path / name).write_text((api.folder / name).read_text())
    cluster = {"server": relay.url, "certificate-authority": "tls.crt"}
    user = {"client-certificate": "tls.crt", "client-key": "tls.key"}
    assert once(api, write_kubeconfig(tmp_path / "kubeconfig", cluster, user)).synced


def test_a_broken_kubeconfig_gets_one_line_that_quotes_no_secret(api, tmp_path):
    (tmp_path / "kubeconfig").write_text("users:\n- user: {token: secret: :\n")
    with pytest.raises(FatalError, match=r"cannot be used: line 2 is not YAML$"):
        once(api, SourceConfig(kubeconfig=tmp_path / "kubeconfig"))


def test_create_posts_an_event_and_says_whether_it_was_taken(api, start_feed):
    feed = start_feed(api.netns, source_of(api)).wait_connected()
    path = "/api/v1/namespaces/default/events"
    about = {"kind": "Service", "namespace": "default", "name": "web"}
    event = {"metadata": {"name": "once"}, "involvedObject": about, "reason": "Tested"}
    assert feed.call(feed.feed.create(path, event))
    assert not feed.call(feed.feed.create(path, event))
    assert api.request("GET", f"{path}/once")["reason"] == "Tested"
    api.request("DELETE", f"{path}/once")


def test_the_api_source_loads_none_of_the_heavy_libraries(api):
    heavy = "{'aiohttp', 'kubernetes_asyncio', 'yaml'}"
    script = (
        f"import sys, edgeproxy.sources.feed, edgeproxy.sources.api_source; print({heavy} & set(sys.modules))"
    )
    assert api.netns.run(sys.executable, "-c", script) == "set()\n"
