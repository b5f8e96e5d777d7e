"""The standby's static pod, and the script that keeps it. tests/cluster gives both to a real kubelet."""

import json
import os
import subprocess
from contextlib import contextmanager

import pytest

from edgeproxy.cli.run import run
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.runtime import standby_pod
from tests.quick.admin.test_chart import API, DAEMONSET, flags_of, pod_of, render

ON = f"{API},standby.enabled=true"


def given_to_installer(objects):
    """As the kubelet expands them."""
    _, installer = pod_of(objects)["containers"]
    return {each["name"]: each["value"].replace("$$", "$") for each in installer["env"]}


def static_pod(objects):
    return json.loads(given_to_installer(objects)["MANIFEST"])


def test_it_is_off_by_default():
    assert "standby" not in str(render(API)) + str(render("cleanup=true"))
    assert render(API, "standby=null") == render(API)


def test_it_has_the_agents_settings_and_needs_nothing_from_the_cloud():
    objects = render(
        f"{ON},image.tag=v7,image.pullPolicy=Always,imagePullSecrets[0].name=s,nodeSelector.a=b,setSysctls=true",
        "dns.hosts=192.0.2.1 a.test,dns.resolvConf=/run/r/conf,extraArgs={--node-name=$(NODE_NAME)}",
        files=["k3s"],
    )
    spec, (agent, _) = static_pod(objects)["spec"], pod_of(objects)["containers"]
    standby, remover = spec["containers"]
    for key in ("image", "env", "securityContext"):
        assert standby[key] == agent[key]
    assert standby["resources"]["limits"] == agent["resources"]["limits"]
    assert {each["imagePullPolicy"] for each in (standby, remover)} == {"IfNotPresent"}
    assert not {"serviceAccountName", "imagePullSecrets", "nodeSelector", "affinity"} & set(spec)
    assert all("hostPath" in each for each in spec["volumes"])
    from_the_node = {each["name"] for each in pod_of(objects)["volumes"] if "hostPath" in each}
    assert {each["name"] for each in spec["volumes"]} == from_the_node

    def flags(container):
        return {each.partition("=")[0] for each in container["args"]}

    sources = {"--api-server", "--token-file", "--ca-file"}
    assert flags(agent) - flags(standby) == {*sources, "--probe-dir", "--standby-pod"}
    assert set(standby["args"]) - set(agent["args"]) == {"--standby"}


def test_only_containers_with_no_capability_see_the_kubelets_folder():
    objects = render(ON)
    containers = (*pod_of(objects)["containers"], *static_pod(objects)["spec"]["containers"])
    seeing = [each for each in containers if "manifests" in str(each["volumeMounts"])]
    assert [each["name"] for each in seeing] == ["standby-install", "standby-remove"]
    assert all(each["securityContext"]["capabilities"] == {"drop": ["ALL"]} for each in seeing)
    assert run.make_context("run", static_pod(objects)["spec"]["containers"][0]["args"][1:]).params["standby"]


def test_the_agent_names_the_pod_that_goes_with_it():
    renderings = [render(ON, *more) for more in ((), ("image.tag=v2",), ("scope.default=node",))]
    digests = [flags_of(each)["standby_pod"] for each in renderings]
    assert digests == [given_to_installer(each)["DIGEST"] for each in renderings]
    assert len(set(digests)) == 3


@pytest.fixture
def folders(tmp_path):
    made = {name: tmp_path / name for name in ("MANIFESTS", "STATE", "PROBES")}
    for folder in made.values():
        folder.mkdir()
    return made


@contextmanager
def script(action, folders, **variables):
    environment = os.environ | folders | variables | {"PAUSE": "0.01"}
    with subprocess.Popen([DAEMONSET / "standby-pod.sh", action], env=environment) as process:
        try:
            yield
        finally:
            process.terminate()


def test_the_folder_follows_the_agent_that_leads(folders):
    def installed():
        return [each.read_text() for each in folders["MANIFESTS"].glob("edgeproxy*")]

    state, stranger = folders["STATE"], folders["MANIFESTS"] / "etcd.yaml"
    stranger.touch()
    assert not standby_pod.ask_for(state, standby_pod.NONE) and not list(state.iterdir())
    old, new = r'{"old": "%s \n $x"}', '{"new": " "}'
    with script("install", folders, DIGEST="1", MANIFEST=old):
        with script("install", folders, DIGEST="2", MANIFEST=new):
            for digest, manifest in (("1", old), ("2", new), ("1", old)):
                standby_pod.ask_for(state, digest)
                wait_equal(installed, [f"{manifest}\n"])
        wait_for((folders["PROBES"] / "standby-installed").exists, "the probe's file")
        (folders["MANIFESTS"] / "edgeproxy-standby.json").write_text("edited")
        wait_equal(installed, [f"{old}\n"])
        with script("remove", folders):
            standby_pod.ask_for(state, standby_pod.NONE)
            wait_equal(lambda: list(state.iterdir()), [])
    assert list(folders["MANIFESTS"].iterdir()) == [stranger]
