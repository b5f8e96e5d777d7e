"""`edgeproxy group` against a real API server."""

import json
import sys

import pytest

from edgeproxy.cli.main import main
from edgeproxy.lab import objects
from tests.lab.hub.cloud import until, until_equal
from tests.lab.hub.test_node_groups import labelled
from tests.quick.hub.samples import gateway, node, node_group

pytestmark = pytest.mark.xdist_group("hub")


@pytest.fixture
def group(cloud, capsys, monkeypatch):
    """Runs a command in this process, which saves importing the client each time. Gives (status, text)."""
    monkeypatch.setenv("KUBECONFIG", str(cloud.kubeconfig))

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["edgeproxy", "group", *line.split(), *more])
        with cloud.netns.entered(), pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_create_update_and_delete(cloud, group):
    for each in (node("n1"), node("n2", park="a"), node("n3")):
        cloud.put(each)
    create = "create a --node n1 --match-label park=a --gateway-pool 192.0.2.8/29"
    assert group(create, "--dry-run") == (0, "NodeGroup a created (dry run)\n  joining:   n1,n2\n")
    assert cloud.get(node_group("a")) is None
    assert group(create) == (0, "NodeGroup a created\n  joining:   n1,n2\n")
    until_equal(lambda: labelled(cloud), {"n1": "a", "n2": "a", "n3": None})
    assert group("list")[1].splitlines()[1].split() == [
        "a",
        "2/2",
        "NodeGroup",
        "park=a",
        "192.0.2.8/29",
        "n1,n2",
    ]
    assert "node n1 belongs to group a" in group("create b --node n1 --dry-run")[1]
    assert group("update a --node n1") == (0, "NodeGroup a unchanged\n")

    update = "update a --node n3 --remove-match-label park --gateway-pool= -o json"
    expected = {"name": "a", "action": "updated", "joining": ["n3"], "leaving": ["n2"], "warnings": []}
    assert json.loads(group(update, "--dry-run")[1]) == expected | {"dryRun": True}
    assert json.loads(group(update)[1]) == expected | {"dryRun": False}
    live = cloud.get(node_group("a"))
    assert (live["spec"], live["metadata"].get("annotations")) == ({"nodes": ["n1", "n3"]}, None)
    until_equal(lambda: labelled(cloud), {"n1": "a", "n2": None, "n3": "a"})

    assert group("delete a --dry-run") == (0, "NodeGroup a deleted (dry run)\n  leaving:   n1,n3\n")
    assert group("delete a")[0] == 0
    until_equal(lambda: set(labelled(cloud).values()), {None})


def test_mistakes_get_one_line(cloud, group, tmp_path):
    cloud.put(node_group("a"))
    (tmp_path / "broken").write_text("clusters: [")
    (tmp_path / "closed").write_text(cloud.kubeconfig.read_text().replace(":6443", ":1"))
    for line, status, text in (
        ("create a", 1, "exists already"),
        ("update b", 1, "there is no NodeGroup b"),
        ("delete b", 1, "there is no NodeGroup b"),
        ("show b", 1, "there is no group 'b'"),
        ("update a --remove-node n1", 1, "spec.nodes of NodeGroup a does not have 'n1'"),
        ("create ../b", 2, "is not a name"),
        ("create b --match-label park", 2, "is not KEY=VALUE"),
        ("create b --gateway-pool 192.0.2", 2, "is not an address"),
        (f"list --kubeconfig {tmp_path / 'broken'}", 1, "cannot use"),
        (f"list --kubeconfig {tmp_path / 'closed'}", 1, "no answer from https://"),
        (f"list --kubeconfig {cloud.write_kubeconfig('stranger', 'expired')}", 1, "Unauthorized"),
    ):
        code, output = group(line)
        assert (code, text in output, output.count("\n")) == (status, True, 1), output


def test_show_and_validate(cloud, group):
    nodes = node("n1", **{"edgeproxy.io/gateway": "true"}), node("n2", "False"), node("n3", group="by-hand")
    for each in (*nodes, node_group("a", "192.0.2.1", nodes=["n1", "n2"]), gateway("ingress")):
        cloud.put(each)
    until(lambda: cloud.get(gateway("ingress"))["status"]["loadBalancer"], "an address")
    until_equal(lambda: labelled(cloud), {"n1": "a", "n2": "a", "n3": "by-hand"})
    assert group("validate") == (0, "No problems found.\n")

    endpoint = {"addresses": ["10.244.1.2"], "nodeName": "n1"}
    for name, scope in (("till", "group"), ("cache", "node")):
        cloud.apply(objects.service(name, scope=scope), objects.endpoint_slice(name, [endpoint]))
    assert group("show a") == (
        0,
        "a (made by NodeGroup)\n"
        "├── nodes (1/2 ready)\n"
        "│   ├── n1   Ready      gateway\n"
        "│   └── n2   NotReady   -\n"
        "├── gateway (pool 192.0.2.1)\n"
        "│   └── 192.0.2.1   80/TCP   default/ingress\n"
        "└── services\n"
        "    ├── default/cache        scope node            1 endpoint in node, none for n2\n"
        "    ├── default/ingress      scope group,cluster   no endpoint\n"
        "    ├── default/kubernetes   scope cluster         1 endpoint in cluster\n"
        "    └── default/till         scope group           1 endpoint in group\n",
    )
    cloud.put(node_group("b", "192.0.2.0/24", nodes=["n1"]))
    status, output = group("validate -o json")
    assert status == 1
    assert [(each["subject"], each["reason"]) for each in json.loads(output)] == [
        ("NodeGroup b", "NodeInOtherGroup"),
        ("NodeGroup b", "EmptyGroup"),
        ("NodeGroup b", "PoolsOverlap"),
        ("Service default/cache", "Unreachable"),
        ("Service default/till", "Unreachable"),
    ]
    assert "scope node leaves no endpoint for a (from n2), by-hand" in group("validate")[1]
