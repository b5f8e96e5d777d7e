"""EdgeApplications on a real API server."""

import json

import pytest

from tests.lab.hub.cloud import until, until_equal
from tests.quick.hub import oversized
from tests.quick.hub.samples import (
    API,
    GROUP,
    application,
    config_map,
    node,
    replicas_status,
    service,
    workload,
)

pytestmark = pytest.mark.xdist_group("hub")

PLURALS = {
    "apps/v1": ("deployments", "statefulsets", "daemonsets"),
    "batch/v1": ("jobs", "cronjobs"),
    "v1": ("services", "configmaps", "persistentvolumeclaims"),
}


class Team:
    """One namespace, whose objects are called as kubectl calls them: `deployments/web-a`."""

    def __init__(self, cloud, namespace):
        self.cloud, self.namespace = cloud, namespace

    def path(self, name):
        version = next(key for key, plurals in PLURALS.items() if name.split("/")[0] in plurals)
        return f"{'/api/v1' if version == 'v1' else '/apis/' + version}/namespaces/{self.namespace}/{name}"

    def deploy(self, *manifests, **settings):
        """Returns once the hub has made a pass over it."""
        self.app = application(*manifests, namespace=self.namespace, **settings)
        self.cloud.put(self.app)
        return until(self.status, "the application's status")

    def status(self):
        return self.cloud.status(self.app)

    def names(self):
        return {
            f"{plural}/{each['metadata']['name']}"
            for plurals in PLURALS.values()
            for plural in plurals
            for each in self.cloud.request("GET", self.path(plural))["items"]
            if "deletionTimestamp" not in each["metadata"]
        }

    def __getitem__(self, name):
        return self.cloud.find(self.path(name))

    def container(self, name):
        return self[name]["spec"]["template"]["spec"]["containers"][0]

    def patch(self, name, patch):
        return self.cloud.request("PATCH", self.path(name), patch)

    def report(self, name, ready, **counts):
        self.patch(
            f"{name}/status",
            {"status": replicas_status(self[name]["metadata"]["generation"], ready, **counts)},
        )


@pytest.fixture
def team(cloud, namespace):
    cloud.put(node("n1", group="a"))
    cloud.put(node("n2", group="b"))
    return Team(cloud, namespace)


def every_kind():
    pod = {"spec": {"restartPolicy": "Never", "containers": [{"name": "job", "image": "job"}]}}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "0.5Gi"}}}
    database = workload("db", "StatefulSet")
    database["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": claim}]
    web = workload(
        resources={"limits": {"cpu": 1, "memory": "1024Mi"}},
        env=[{"name": "EMPTY", "value": ""}],
        stdin=False,
    )
    others = (
        ("batch/v1", "Job", {"template": pod}),
        ("batch/v1", "CronJob", {"schedule": "@daily", "jobTemplate": {"spec": {"template": pod}}}),
        ("v1", "PersistentVolumeClaim", claim),
    )
    return [
        *(web, database, workload("logs", "DaemonSet"), service(type="NodePort"), config_map(colour="red")),
        *(
            {"apiVersion": v, "kind": kind, "metadata": {"name": "once"}, "spec": spec}
            for v, kind, spec in others
        ),
    ]


def test_every_allowed_kind_is_made_and_removed_again(cloud, team):
    status = team.deploy(*every_kind())
    assert "problems" not in status
    assert team.names() == {
        *(
            "deployments/web-a",
            "deployments/web-b",
            "statefulsets/db-a",
            "statefulsets/db-b",
            "daemonsets/logs",
        ),
        *("services/web", "configmaps/settings", "jobs/once", "cronjobs/once", "persistentvolumeclaims/once"),
    }
    assert (
        team["services/web"]["metadata"]["annotations"]["apps.kubeedge.io/service-topology"]
        == "range-nodegroup"
    )
    assert team["statefulsets/db-b"]["spec"]["template"]["spec"]["nodeSelector"] == {GROUP: "b"}
    team.deploy(*every_kind()[:2], groups=["b"])
    assert team.names() == {"deployments/web-b", "statefulsets/db-b"}


def test_overriders_and_status(cloud, team):
    overriders = {
        "replicas": 3,
        "imageOverriders": [
            {"component": "Registry", "operator": "replace", "value": "mirror.example:5000"},
            {"component": "Tag", "operator": "add", "value": "-arm"},
        ],
        "envOverriders": [
            {
                "containerName": "web",
                "operator": "add",
                "value": [{"name": "HOST", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
            }
        ],
        "commandOverriders": [{"containerName": "web", "operator": "add", "value": ["serve"]}],
        "argsOverriders": [{"containerName": "web", "operator": "remove", "value": ["--debug"]}],
        "resourcesOverriders": [{"containerName": "web", "value": {"limits": {"cpu": "0.5"}}}],
    }
    status = team.deploy(workload(args=["--debug", "-v"]), service(), groups={"a": overriders, "b": {}})
    assert (status["phase"], status["ready"], status["unservedGroups"]) == ("Processing", "0/4", ["a", "b"])
    changed, plain = team.container("deployments/web-a"), team.container("deployments/web-b")
    assert (plain["image"], plain["args"]) == ("web:1", ["--debug", "-v"])
    assert (changed["image"], changed["command"], changed["args"]) == (
        "mirror.example:5000/web:1-arm",
        ["serve"],
        ["-v"],
    )
    assert (changed["env"][0]["name"], changed["resources"]) == ("HOST", {"limits": {"cpu": "500m"}})
    team.report("deployments/web-a", 3)
    team.report("deployments/web-b", 1)
    until_equal(lambda: team.status()["phase"], "Available")
    row = cloud.kubectl("get", "eapp", "-n", team.namespace, "--no-headers").split()
    assert row[:4] == ["shop", "4/4", "2/2", "Available"]
    assert {each["conditions"] for each in team.status()["workloadStatus"]} == {"Available"}


def test_drift_is_repaired_and_other_controllers_fields_stay(team):
    team.deploy(
        workload(), service(type="NodePort"), config_map(colour="red"), groups={"a": {"replicas": 2}, "b": {}}
    )
    before = {name: team[name] for name in team.names()}
    tampered = {
        "template": {"spec": {"containers": [{"name": "web", "image": "web:1", "args": ["--debug"]}]}}
    }
    team.patch(
        "deployments/web-b", {"spec": {"replicas": 7, **tampered}, "metadata": {"labels": {"theirs": "1"}}}
    )
    team.patch("deployments/web-a", {"spec": {"replicas": 9}, "metadata": {"labels": None}})
    team.patch(
        "services/web", {"spec": {"selector": {"extra": "1"}, "ports": [{"name": "http", "port": 81}]}}
    )
    team.cloud.request("DELETE", team.path("configmaps/settings"))
    until_equal(lambda: team["deployments/web-a"]["spec"], before["deployments/web-a"]["spec"])
    until_equal(lambda: team["services/web"]["spec"], before["services/web"]["spec"])
    until_equal(
        lambda: team["deployments/web-b"]["spec"], before["deployments/web-b"]["spec"] | {"replicas": 7}
    )
    assert team["deployments/web-b"]["metadata"]["labels"]["theirs"] == "1"
    assert until(lambda: team["configmaps/settings"], "the ConfigMap")["data"] == {"colour": "red"}


def test_a_field_that_the_template_drops_is_removed(team):
    team.deploy(workload(pod={"hostNetwork": True}), service(), groups=["a"])
    recreated = workload()
    recreated["spec"]["strategy"] = {"type": "Recreate"}
    assert "problems" not in team.deploy(
        recreated, service(annotations={"edgeproxy.io/scope": "node"}), groups=["a"]
    )
    assert "hostNetwork" not in team["deployments/web-a"]["spec"]["template"]["spec"]
    assert team["deployments/web-a"]["spec"]["strategy"] == {"type": "Recreate"}
    assert team["services/web"]["metadata"]["annotations"].keys() == {
        "edgeproxy.io/scope",
        "edgeproxy.io/applied",
    }


def test_objects_of_others_are_never_taken_over(cloud, team):
    theirs = workload("web-a")
    theirs["metadata"] |= {"namespace": team.namespace, "labels": {"edgeproxy.io/application": "shop"}}
    cloud.put(theirs)
    team.deploy(service(), name="first")
    before = team["deployments/web-a"], team["services/web"]
    status = team.deploy(workload(), service(type="NodePort"))
    assert [(each["reason"], each["message"].split(" exists")[0]) for each in status["problems"]] == [
        ("NotOwned", "spec.workloadTemplate.manifests[0].metadata.name: Deployment web-a"),
        ("NotOwned", "spec.workloadTemplate.manifests[1].metadata.name: Service web"),
    ]
    assert team["deployments/web-b"]
    team.deploy(workload(), groups=["b"])
    assert (team["deployments/web-a"], team["services/web"]) == before

    team.deploy(workload())
    cloud.delete(theirs)
    until(lambda: "problems" not in team.status(), "the name to be noticed free")
    assert team["deployments/web-a"]["metadata"]["ownerReferences"][0]["name"] == "shop"


def test_a_bad_manifest_is_named_and_spoils_only_itself(cloud, team):
    team.deploy(workload(), workload("api"), groups=["a"])
    elsewhere = config_map()
    elsewhere["metadata"]["namespace"] = "kube-system"
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": "admin"},
    }
    status = team.deploy(
        workload(image="web:2"),
        workload("api", env="not a list"),
        binding,
        elsewhere,
        workload("ports", ports=[{"containerPort": 70000}]),
        workload("typo", imagePullPolice="Never"),
        groups=["a"],
    )
    messages = sorted(each["message"] for each in status["problems"])
    expected = (
        "[1].spec.template.spec.containers[0].env: Expected `array`",
        "[2].kind: ",
        "[3].metadata.namespace: ",
        "spec.template.spec.containers[0].ports[0].containerPort: Invalid value",
        'unknown field "spec.template.spec.containers[0].imagePullPolice"',
    )
    assert [text in message for text, message in zip(expected, messages, strict=True)] == [True] * 5, messages
    assert sorted(message for _, message in cloud.events(team.app)) == messages
    assert team.names() == {"deployments/web-a", "deployments/api-a"}
    assert team.container("deployments/web-a")["image"] == "web:2"


def test_a_later_group_waits_for_the_earlier_ones(cloud, team):
    def waits_for(count):
        expected = f"a (Deployment web-a has {count} of 2 replicas updated and ready)"
        until_equal(lambda: team.status().get("waitingFor"), expected)

    team.deploy(workload(replicas=3), order="a=2, b")
    team.report("deployments/web-a", 1, total=3)
    waits_for(1)
    assert team.names() == {"deployments/web-a"}
    assert team.status()["message"].startswith("waiting for a ")
    team.report("deployments/web-a", 2, total=3)
    until(lambda: team["deployments/web-b"], "the second group")

    team.deploy(workload(replicas=3, image="web:2"), order="a=2, b")
    waits_for(0)
    team.report("deployments/web-a", 3, total=4, updated=2)
    waits_for(1)
    assert (team.container("deployments/web-a")["image"], team.container("deployments/web-b")["image"]) == (
        "web:2",
        "web:1",
    )
    team.report("deployments/web-a", 3, total=4, updated=3)
    until_equal(lambda: team.container("deployments/web-b")["image"], "web:2")
    until(lambda: "waitingFor" not in team.status(), "the wait to end")


def test_a_manifest_too_deep_to_decode_spoils_only_itself(cloud, team):
    text = json.dumps(application(config_map(deep="HERE"), service(), namespace=team.namespace))
    connection = cloud.connect()
    path = f"/apis/{API}/namespaces/{team.namespace}/edgeapplications"
    headers = {"Authorization": f"Bearer {cloud.token}", "Content-Type": "application/json"}
    connection.request("POST", path, text.replace('"HERE"', "[" * 2000 + "]" * 2000), headers)
    assert connection.getresponse().status == 201
    connection.close()
    try:
        ours = f"/api/v1/namespaces/{team.namespace}/events?fieldSelector=source=edgeproxy-hub"
        events = until(lambda: cloud.request("GET", ours)["items"], "an Event")
        assert (
            events[0]["message"]
            == "spec.workloadTemplate.manifests[0]: it is nested more than 50 levels deep"
        )
        assert team.names() == {"services/web"}
    finally:
        cloud.request("DELETE", f"{path}/shop")


def test_an_application_that_would_render_too_much_makes_nothing_and_holds_up_no_other(cloud, team):
    huge = oversized.huge_overrider()
    huge["metadata"]["namespace"] = team.namespace
    cloud.put(huge)
    assert "problems" not in team.deploy(workload("small"))
    assert "more than 16 MiB" in until(lambda: cloud.status(huge), "its status")["message"]
    assert team.names() == {"deployments/small-a", "deployments/small-b"}
