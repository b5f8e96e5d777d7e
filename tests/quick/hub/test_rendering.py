"""From an EdgeApplication to objects."""

import copy
import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.hub.plan.overriders import override_image
from edgeproxy.hub.plan.rendering import render
from edgeproxy.hub.plan.spec import ImageOverrider
from tests.quick.hub import oversized
from tests.quick.hub.samples import GROUP, application, config_map, merged, service, stored, workload

SUM = "sha256:" + "ab" * 32


def rendered(*manifests, **settings):
    return render(stored(application(*manifests, **settings)))


def pod_of(desired):
    return desired.body["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("image", "rule", "expected"),
    [
        ("web", ("Registry", "replace", "r.example"), "r.example/web"),
        ("team/web:1", ("Registry", "replace", "r.example"), "r.example/team/web:1"),
        ("localhost/web", ("Registry", "add", ":5000"), "localhost:5000/web"),
        ("r:5000/team/web", ("Registry", "remove"), "team/web"),
        ("r:5000/web", ("Tag", "replace", "2"), "r:5000/web:2"),
        ("r.example/team/web:1", ("Repository", "replace", "api"), "r.example/api:1"),
        (f"web:1@{SUM}", ("Repository", "add", "-arm"), f"web-arm:1@{SUM}"),
        (f"web:1@{SUM}", ("Tag", "replace", "2"), "web:2"),
        (f"web@{SUM}", ("Tag", "remove"), "web"),
        ("web:1", ("Tag", "replace", SUM), f"web@{SUM}"),
        ("web:1", ("Tag", "replace", f"@{SUM}"), f"web@{SUM}"),
    ],
)
def test_images(image, rule, expected):
    assert override_image(image, ImageOverrider(*rule)) == expected


def test_overriders_edit_only_their_container_and_target():
    env = [{"name": name, "value": "old"} for name in "ABC"]
    web = workload(env=env, command=["run"], resources={"limits": {"cpu": 1, "memory": "1Gi"}})
    web["spec"]["template"]["spec"]["containers"].append({"name": "side", "image": "side:1"})
    predicate = {"path": "/spec/template/spec/containers/1/image"}
    overriders = {
        "replicas": 0,
        "imageOverriders": [
            {"component": "Tag", "operator": "replace", "value": "2", "predicate": predicate}
        ],
        "envOverriders": [
            {
                "containerName": "web",
                "operator": "replace",
                "value": [{"name": n, "value": "new"} for n in "DA"],
            },
            {"containerName": "web", "operator": "remove", "value": [{"name": "B"}]},
        ],
        "commandOverriders": [{"containerName": "web", "operator": "add", "value": ["--fast"]}],
        "resourcesOverriders": [{"containerName": "web", "value": {"limits": {"cpu": 2}}}],
    }
    result = rendered(web, workload("db"), groups={"a": overriders, "b": {}})
    web_a, db_a, web_b, _ = result.objects
    assert result.faults == []
    assert pod_of(web_a)["containers"] == [
        {
            "name": "web",
            "image": "web:1",
            "env": [{"name": "A", "value": "new"}, env[2], {"name": "D", "value": "new"}],
            "command": ["run", "--fast"],
            "resources": {"limits": {"cpu": 2, "memory": "1Gi"}},
        },
        {"name": "side", "image": "side:2"},
    ]
    assert (db_a.body["spec"]["replicas"], pod_of(db_a)["containers"]) == (
        0,
        [{"name": "db", "image": "web:1"}],
    )
    assert pod_of(web_b)["containers"] == web["spec"]["template"]["spec"]["containers"]


def test_no_selector_matches_another_targets_pods():
    labels = [{"labelSelector": {"matchLabels": {"city": city}}} for city in ("lyon", "oslo")]
    specs = [each.body["spec"] for each in rendered(workload(), labels=labels).objects]
    assert len(specs) == 4
    for one in specs:
        wanted = one["selector"]["matchLabels"].items()
        assert [each for each in specs if wanted <= each["template"]["metadata"]["labels"].items()] == [one]


def test_placement_adds_to_the_templates_own():
    own = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in ("gpu", "tpu")]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    pod = {
        "nodeSelector": {"os": "linux"},
        "affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": own}}},
    }
    big = {"key": "size", "operator": "NotIn", "values": ["small"]}
    selectors = (
        {"matchLabels": {"city": "lyon"}},
        {"matchLabels": {"city": "lyon"}, "matchExpressions": [big]},
    )
    labels = [{"labelSelector": each} for each in selectors]
    by_group, by_city, by_both = rendered(workload(pod=pod), groups=["a"], labels=labels).objects
    assert pod_of(by_group)["nodeSelector"] == {"os": "linux", GROUP: "a"}
    assert str(by_city) == "Deployment web-ls-" + hashlib.sha256(b"citylyon").hexdigest()[:8]
    added = [{"key": "city", "operator": "In", "values": ["lyon"]}, big]
    assert pod_of(by_both)["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [
        {"matchExpressions": term["matchExpressions"] + added} for term in own
    ]
    assert [each["topologyKey"] for each in pod_of(by_both)["topologySpreadConstraints"]] == [GROUP]


@pytest.mark.parametrize("own", [{}, {"edgeproxy.io/scope": "group,cluster"}, {"topologyKeys": '["city"]'}])
def test_a_service_is_scoped_to_the_group_unless_it_has_a_scope(own):
    (made,) = rendered(service(annotations=own)).objects
    annotations = merged(made.body["metadata"]["annotations"], {"edgeproxy.io/applied": None})
    assert annotations == (own or {"apps.kubeedge.io/service-topology": "range-nodegroup"})


def overriding(**overriders):
    return {"groups": {"a": overriders, "b": {}}}


def expression(**requirement):
    return {
        "groups": ["b"],
        "labels": [{"labelSelector": {"matchExpressions": [{"key": "k", **requirement}]}}],
    }


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"groups": ["b", "b"]}, "targetNodeGroups[1]"),
        ({"groups": ["a b", "b"]}, "targetNodeGroups[0].name"),
        ({"groups": ["A", "b"]}, "manifests[0].metadata.name"),
        (overriding(replicas=-1), "overriders.replicas"),
        (overriding(imageOverriders=[{"component": "Tag", "operator": "add"}]), "imageOverriders[0].value"),
        (overriding(imageOverriders=[{"component": "Repository", "operator": "remove"}]), "[0].operator"),
        (
            overriding(
                imageOverriders=[{"component": "Tag", "operator": "remove", "predicate": {"path": "/kind"}}]
            ),
            "imageOverriders[0].predicate.path",
        ),
        (
            overriding(envOverriders=[{"containerName": "wbe", "operator": "add"}]),
            "envOverriders[0].containerName",
        ),
        (expression(operator="Near"), "matchExpressions[0].operator"),
        (expression(operator="In"), "matchExpressions[0].values"),
        (expression(operator="In", values=["a b"]), "matchExpressions[0]"),
    ],
)
def test_a_bad_target_is_named_and_spoils_only_itself(settings, field):
    result = rendered(workload(), **settings)
    assert [each.field.endswith(field) for each in result.faults] == [True], result.faults
    assert list(map(str, result.objects)) == ["Deployment web-b"]


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        ({}, ""),
        (config_map("../secrets/x"), ".metadata.name"),
        (config_map("good"), ".metadata.name"),
        (merged(config_map(), {"kind": "Secret"}), ".kind"),
        (workload("d" * 51, "StatefulSet"), ".metadata.name"),
        (merged(workload(), {"spec": {"selector": None}}), ".spec"),
        (
            {
                "apiVersion": "batch/v1",
                "kind": "Job",
                "metadata": {"name": "j"},
                "spec": {"ttlSecondsAfterFinished": 0},
            },
            ".spec.ttlSecondsAfterFinished",
        ),
    ],
)
def test_a_bad_manifest_is_named_and_spoils_only_itself(manifest, field):
    result = rendered(config_map("good"), manifest, groups=["a"])
    assert [each.field for each in result.faults] == [f"spec.workloadTemplate.manifests[1]{field}"]
    assert list(map(str, result.objects)) == ["ConfigMap good"]


@pytest.mark.parametrize(("count", "size"), [(2501, 1), (20, 1 << 20)])
def test_an_application_is_bounded(count, size):
    result = rendered(workload(args=["x" * size]), groups=[f"g{number}" for number in range(count)])
    assert (result.objects, [each.field[:4] for each in result.faults]) == ([], ["spec"])


def paths(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from paths(child, (*path, key))


FULL = workload(
    replicas=1,
    env=[{"name": "A"}],
    args=["a"],
    resources={"limits": {"cpu": 1}},
    pod={
        "nodeSelector": {},
        "initContainers": [{"name": "init"}],
        "topologySpreadConstraints": [{"topologyKey": "k"}],
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{}]}}
        },
    },
)


@given(st.sampled_from(list(paths(FULL))), st.sampled_from([None, 1, "text", [], [1], [None], {}, {"a": []}]))
def test_any_value_in_any_field_gives_objects_or_a_fault(path, value):
    manifest = holder = copy.deepcopy(FULL)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    overriders = {
        "imageOverriders": [{"component": "Tag", "operator": "remove"}],
        "envOverriders": [{"containerName": "web", "operator": "add", "value": [{"name": "B"}]}],
        "argsOverriders": [{"containerName": "web", "operator": "add", "value": ["b"]}],
        "resourcesOverriders": [{"containerName": "web", "value": {"limits": {"cpu": 2}}}],
    }
    labels = [{"labelSelector": {"matchLabels": {"a": "b"}}, "overriders": overriders}]
    result = rendered(manifest, groups={"a": overriders}, labels=labels)
    assert bool(result.faults) != (len(result.objects) == 2)


@pytest.mark.parametrize("case", oversized.CASES)
def test_a_small_application_that_would_render_too_much_is_refused_at_its_target(case):
    rendering = render(stored(oversized.CASES[case]()))
    (fault,) = rendering.faults
    assert not rendering.objects
    assert fault.field.startswith("spec.workloadScope.target") and "split the application" in fault.cause


def test_five_workloads_with_a_dozen_overriders_in_each_of_500_groups_are_not_too_much():
    env = [{"name": f"SETTING_{number}", "value": "on"} for number in range(20)]
    rules = [{"containerName": "web0", "operator": "add", "value": [each]} for each in env[:12]]
    groups = {f"site-{number}": {"envOverriders": rules} for number in range(500)}
    rendering = rendered(*(workload(f"web{number}", env=env) for number in range(5)), groups=groups)
    assert len(rendering.objects) == 2500 and not rendering.faults
