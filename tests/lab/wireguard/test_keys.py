"""Keys through a real API server, under the chart's own roles and admission policy."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.runtime.config import SourceConfig
from edgeproxy.site.wireguard.identity import Identity, numbers_for
from tests.lab import release
from tests.lab.control_plane import ControlPlane
from tests.lab.kubeedge.cloud import role_for
from tests.lab.sources.relay import Relay
from tests.lab.sources.running import source_of
from tests.lab.wireguard.keys import (
    RunningDirectory,
    add_peer,
    annotation_of,
    made_up_key,
    published,
    refusal_of,
    wait_for_policy,
)
from tests.quick.admin.test_chart import API, render

pytestmark = pytest.mark.xdist_group("wireguard-keys")

CLOUD, FAR, NEW = map(made_up_key, ("cloud", "far", "new"))
ON = (API, "wireguard.mode=all", "wireguard.rendezvous={cloud=192.0.2.1:4795}")


@pytest.fixture(scope="module")
def charted():
    """Its own control plane, since a policy outlives its deletion for a moment."""
    made = ControlPlane(users=[("system:node:here", "system:nodes")])
    made.apply(*(each for (kind, _), each in render(*ON).items() if kind != "DaemonSet"))
    made.apply(*role_for("kubelets", "Group", "system:nodes", [("", ["nodes", "nodes/status"], ["patch"])]))
    made.apply(objects.node("here"))
    wait_for_policy(made, made.tokens["system:node:here"], "here")
    yield made
    made.close()


@pytest.fixture
def api(charted):
    charted.reset()
    charted.request("DELETE", "/api/v1/namespaces/default/pods?gracePeriodSeconds=0")
    charted.apply(objects.node("here", "shop"))
    return charted


def token_on(api, node=None):
    """The agent's, as a kubelet gets it for a pod on that node."""
    spec = {}
    if node:
        pod = {
            "nodeName": node,
            "serviceAccountName": "edgeproxy",
            "containers": [{"name": "a", "image": "a"}],
        }
        if not api.find(f"/api/v1/namespaces/default/pods/{node}"):
            api.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": node}, "spec": pod})
        spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": node}}
    path = "/api/v1/namespaces/default/serviceaccounts/edgeproxy/token"
    return api.request("POST", path, {"spec": spec})["status"]["token"]


@pytest.fixture
def start(api, tmp_path):
    """A node's directory, with its pod's token. Its state folder outlives it."""
    with ExitStack() as stack:

        def start(name="here", *servers, token=None, **settings):
            (tmp_path / f"{name}.token").write_text(token or token_on(api, name))
            source = source_of(api, *servers, token_file=tmp_path / f"{name}.token")
            running = RunningDirectory(api.netns, source, tmp_path / name, name, **settings)
            stack.callback(running.stop)
            return running

        yield start


def annotated(**annotations):
    return {"metadata": {"annotations": annotations}}


def accepted(key):
    return annotated(**{names.WIREGUARD_ACCEPTED: key})


def test_the_policy_keeps_a_node_to_its_own_key(api):
    add_peer(api, "far")
    api.request("PATCH", "/api/v1/nodes/here", annotated(owner="shop"))
    agent, kubelet, first = token_on(api, "here"), api.tokens["system:node:here"], made_up_key("here")
    assert refusal_of(api, agent, "here", published("here"), dry_run=False) is None
    address = {"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.9"}]}}
    only = "may change only"
    for token, name, patch, words in [
        (agent, "far", published("far", NEW, FAR), "only to its own Node"),
        (token_on(api), "here", published("here", NEW, first), "with its pod's token"),
        (agent, "here", address, only),
        (agent, "here", {"metadata": {"labels": {names.KUBEEDGE_GROUP: "plant"}}}, only),
        (agent, "here", {"metadata": {"labels": {names.KUBEEDGE_GROUP: None}}}, only),
        (agent, "here", {"metadata": {"labels": {names.RELAY: "true"}}}, only),
        (agent, "here", {"metadata": {"finalizers": ["example.com/stay"]}}, only),
        (agent, "here", annotated(owner=None), only),
        (agent, "here", accepted(NEW), only),
        (kubelet, "here", accepted(NEW), "only an administrator"),
        (kubelet, "far", published("far", NEW, FAR), "only its own key"),
        *(
            (token, "here", patch, "first key")
            for token in (agent, kubelet)
            for patch in (published("here", NEW), annotated(**{names.WIREGUARD: None}))
        ),
    ]:
        assert words in (refusal_of(api, token, name, patch) or ""), patch
    assert "cannot patch" in refusal_of(api, agent, "here", published("here"), part="")
    assert "only an administrator" in refusal_of(api, kubelet, "here", accepted(NEW), part="")
    assert refusal_of(api, agent, "here", published("here", NEW, first)) is None
    assert refusal_of(api, kubelet, "here", address | annotated(volumes="managed")) is None


def test_a_key_from_its_first_day_to_its_nodes_deletion(api, start, tmp_path, caplog):
    api.apply(objects.node("cloud", "cloud"))
    cloud, here = start("cloud"), start()
    first, private = here.directory.own.public_key, here.directory.private_key_path.read_text().strip()
    cloud.wait_keys(here=first)
    here.wait_keys(cloud=cloud.directory.own.public_key)
    assert here.directory.private_key_path.stat().st_mode & 0o777 == 0o600
    assert private not in caplog.text + json.dumps(api.find("/api/v1/nodes"))

    def replace_the_disk():
        here.stop()
        here.directory.private_key_path.unlink()
        again = start()
        cloud.wait_problem("WireGuardKeyChanged", again.directory.own.public_key)
        assert again.wait_problem("WireGuardKeyChanged").mistake_in.kind == "Node"
        return again, again.directory.own.public_key

    here, second = replace_the_disk()
    assert cloud.keys() == {"here": first}
    api.apply(objects.node("late", "plant"))
    late = start("late", wanted=["here"])  # It never saw the first key.
    remedy = late.wait_problem("WireGuardKeyChanged").message
    assert late.directory.get("here") is None
    late.stop()
    api.delete(objects.node("late"))
    api.kubectl(*remedy.split("`")[-2].split()[1:])
    cloud.wait_keys(here=second)
    here.wait(lambda: not here.reasons() | cloud.reasons(), "the reports to end")

    here, third = replace_the_disk()
    api.delete(objects.node("here"))
    cloud.wait_keys()
    api.apply(objects.node("here", "shop"))
    cloud.wait_keys(here=third)
    here.wait(lambda: not here.reasons() | cloud.reasons(), "the reports to end")


def test_keys_and_revocations_survive_a_reboot_with_no_api_server(api, start, lab, tmp_path):
    gone, *_ = [add_peer(api, name) for name in ("gone", "cloud", "far", "caller")]
    here = start(wanted=["far", "gone"])
    assert here.do("introduce", Identity("caller", numbers_for("caller")[0], made_up_key("caller")))
    here.wait(lambda: len(here.keys()) == 4 and here.store.own_node and here.store.own_node.wireguard, "keys")
    api.delete(gone)
    expected = {"cloud": CLOUD, "far": FAR, "caller": made_up_key("caller")}
    here.wait_keys(**expected)
    here.stop()
    # The released agent opens this cache, and a rollback to it leaves the keys alone.
    script = (
        "import sys; from pathlib import Path; from edgeproxy.sources.cache.file import *;"
        "print(CacheFile(Path(sys.argv[1])).read(Header('here', frozenset(), 0))[1])"
    )
    command = [sys.executable, "-c", script, tmp_path / "here/cache.db"]
    read = subprocess.run(command, env=release.environment(lab), capture_output=True, text=True, check=True)
    assert "Node(name='here'" in read.stdout and "wireguard=" not in read.stdout
    rebooted = start("here", "https://127.0.0.1:1", wanted=["far", "gone"])
    assert rebooted.keys() == expected and rebooted.directory.own == here.directory.own


def test_a_node_pays_nothing_for_those_that_it_does_not_talk_to(api, tmp_path):
    for name in ("cloud", "far", *(f"stranger-{count}" for count in range(20))):
        add_peer(api, name)
    relay = Relay(api)
    try:
        here = RunningDirectory(api.netns, relay.source, tmp_path, wanted=["far"])
        here.wait_keys(cloud=CLOUD, far=FAR)
        here.wait(lambda: here.store.own_node and here.store.own_node.wireguard, "its own key")
        here.wait_connected()
        before = relay.received["nodes"]
        for count in range(20):
            api.request("PATCH", f"/api/v1/nodes/stranger-{count}/status", {"status": {"phase": "Running"}})
        api.delete(objects.node("far"))
        here.wait_keys(cloud=CLOUD)
        assert relay.received["nodes"] - before < 1500  # The one deletion.
        assert here.node_names() == {"here"}
        here.do("want", ["stranger-7"])
        here.wait_keys(**{"cloud": CLOUD, "stranger-7": made_up_key("stranger-7")})
        assert not here.reasons()
        here.stop()
    finally:
        relay.close()


def test_an_administrator_publishes_for_a_node_that_may_not(api, start, tmp_path):
    here = start(token=token_on(api))
    assert "with its pod's token" in here.wait_problem("WireGuardKeyUnpublished").message
    api.kubectl("patch", "node", "here", "--patch", key_command("here", tmp_path / "here"))
    here.wait(lambda: "WireGuardKeyUnpublished" not in here.reasons(), "the report to end")
    assert annotation_of(api, "here").split()[1] == here.directory.own.public_key


def test_keys_come_from_a_folder_of_manifests_too(api, tmp_path):
    folder = ManifestFolder(tmp_path / "manifests")
    far = {"apiVersion": "v1", "kind": "Node"} | yaml.safe_load(key_command("far", tmp_path / "far"))
    folder.apply(far)
    here = RunningDirectory(
        api.netns, SourceConfig(manifests=folder.folder), tmp_path / "here", "here", ["far"]
    )
    try:
        here.wait_keys(far=far["metadata"]["annotations"][names.WIREGUARD_ACCEPTED])
        assert here.directory.own.public_key in here.wait_problem("WireGuardKeyUnpublished").message
        own = json.loads(key_command("here", tmp_path / "here", "-o", "json"))
        folder.apply({"apiVersion": "v1", "kind": "Node"} | own)
        here.wait(lambda: not here.reasons(), "the report to end")
        folder.delete(far)
        here.wait_keys()
    finally:
        here.stop()


def key_command(name, state_dir, *more):
    command = [sys.executable, "-m", "edgeproxy", "wireguard", "key", "--node-name", name, *more]
    return subprocess.run(
        [*command, "--state-dir", state_dir], capture_output=True, text=True, check=True
    ).stdout
