"""Files as people save them."""

import io
import json

import pytest
import yaml

from edgeproxy.cluster.records import KINDS, EndpointSlice, Namespace, Node, Service
from edgeproxy.lab import objects
from edgeproxy.sources.manifests import documents
from edgeproxy.sources.manifests.errors import ManifestError
from edgeproxy.sources.manifests.folder import Folder, list_files

OBJECTS = [objects.service("web", "10.96.0.1", labels={"note": "é"}), objects.namespace("team", "group")]
YAML = yaml.safe_dump_all(OBJECTS, allow_unicode=True)
LIST = {"apiVersion": "v1", "kind": "List", "items": OBJECTS}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


def read_entries(data, only_json):
    return list(documents.read_entries(io.BytesIO(data), only_json))


def records(data):
    return [record for entry in read_entries(data, only_json=False) for record in entry.item.records]


@pytest.mark.parametrize(
    "data",
    [
        YAML.replace("\n", "\r\n").encode(),
        YAML.encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.encode("utf-32"),
        YAML.encode("cp1252"),
        YAML.replace("---\n", "---\n\ufeff").encode(),
        f"# A comment\n---\n---\n{YAML}\n---\n{{}}\n".encode(),
        f"{YAML}---\nkind: ConfigMap\ndata: {{1: 2024-13-45, on: =}}\n".encode(),
        f"{YAML}---\nresources: [web.yaml]\n".encode(),
        yaml.safe_dump(LIST).encode(),
        yaml.safe_dump(LIST, default_flow_style=True).encode(),
        json.dumps(LIST, indent="\t").encode(),
        json.dumps(OBJECTS).encode(),
        "\n".join(map(json.dumps, OBJECTS)).encode(),
    ],
    ids=range(14),
)
def test_every_spelling_gives_the_same_records(data):
    assert [each.name for each in records(data)] == ["web", "team"]
    assert records(data) == records(YAML.encode())


def test_a_typed_list_names_its_items_and_merges_and_timestamps_are_read():
    text = """
kind: ServiceList
items:
- metadata: {name: a, creationTimestamp: 2024-05-01T14:00:00+02:00}
  spec: &spec {clusterIP: None, ports: [{port: 80}]}
- metadata: {name: b}
  spec: {<<: *spec, publishNotReadyAddresses: yes}
"""
    a, b = records(text.encode())
    assert (a.created, b.headless, b.publish_not_ready, b.ports) == (
        "2024-05-01T12:00:00Z",
        True,
        True,
        a.ports,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("kind: Service\nspec: [\n", "line 3: it is not YAML"),
        ("kind: Service\n---\nerror: no cluster\n...\n\0", "line 5: it is not YAML"),
        ("kind: Service\nmetadata: {name: a}\nkind: Service\n", "line 3: `kind` is given twice"),
        ("---\n\nmetadata: {name: a}\n", "line 3: .* it has no kind"),
        ("---\nkind: service\n", "line 2: kind 'service' is not known; write Service"),
        ('{"kind": "List ", "items": []}', "write List"),
        ("just some text", "line 1: this is not a Kubernetes object"),
        ("a: !!python/name:os.system", "line 1: it is not YAML"),
        ("a: !!int x", "line 1: a value in this document cannot be read"),
        ("a: *nothing", "line 1: it is not YAML"),
        ("a:\n  " + "- " * 101, "line 2: it is nested more than 100 deep"),
        ("[" * 100_000, "nest"),
        (BOMB, "aliases expand to more than"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]", "aliases expand to more than"),
    ],
    ids=range(14),
)
def test_a_broken_file_gets_its_line_and_cause(text, cause):
    with pytest.raises(ManifestError, match=cause):
        read_entries(text.encode(), only_json=False)


def test_a_name_that_kubernetes_would_refuse_gets_a_warning():
    (entry,) = read_entries(b"kind: Service\nmetadata: {name: My_Web}", only_json=False)
    assert entry.item.records and "would refuse the name 'My_Web'" in entry.item.fault


@pytest.mark.parametrize("text", ['{\n"kind": "Service",\n}', '{}\n{}\n{"kind"', "{}\n\nnonsense"])
def test_broken_json_gets_its_line(text):
    with pytest.raises(ManifestError, match="line 3: it is not JSON"):
        read_entries(text.encode(), only_json=True)


class Site:
    def __init__(self, root):
        self.root, self.folder, self.tables = root, Folder("here", 256), {kind: {} for kind in KINDS}

    def save(self, name, *manifests):
        (self.root / "draft").write_text(json.dumps(manifests))
        (self.root / "draft").replace(self.root / name)
        content = self.folder.read(list_files(self.root), self.tables)
        for kind, key, record in content.changes:
            self.tables[kind][key] = record
            if record is None:
                del self.tables[kind][key]
        return content.faults

    def cluster_ips(self):
        return {each.name: each.cluster_ips for each in self.tables[Service].values()}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_this_node_and_omitted_namespaces_are_implied_but_a_broken_namespace_is_not(site):
    broken = objects.namespace("strict") | {"metadata": {"name": "strict", "annotations": ["scope"]}}
    site.save(
        "a.json", objects.service("a", namespace="team"), objects.service("b", namespace="strict"), broken
    )
    assert list(site.tables[Namespace].values()) == [Namespace("team")]
    assert list(site.tables[Node].values()) == [Node("here")]


def test_a_service_without_a_cluster_ip_gets_one_from_its_name(site):
    site.save("a.json", objects.service("y"), objects.service("peers", "None"))
    assert site.cluster_ips() == {"y": ("10.111.112.79",), "peers": ()}
    site.save("b.json", objects.service("fixed", "10.111.112.79"))
    assert site.cluster_ips()["y"] == ("10.111.112.80",)


def test_a_newcomer_never_takes_an_assigned_address(site):
    """Among this many names, about 15 of the new ones hash to the address of an old one."""
    site.save("a.json", *(objects.service(f"old{count}") for count in range(1000)))
    before = site.cluster_ips()
    site.save("b.json", *(objects.service(f"new{count}") for count in range(1000)))
    assert before.items() <= site.cluster_ips().items() and len(set(site.cluster_ips().values())) == 2000


def test_a_bad_object_keeps_its_last_version_and_the_rest_of_its_file_is_applied(site):
    site.save("a.json", objects.service("a", "10.96.0.1"), objects.service("b", "10.96.0.2"))
    faults = site.save("a.json", objects.service("a", "10.96.0.999"), objects.service("b", "10.96.0.3"))
    assert site.cluster_ips() == {"a": ("10.96.0.1",), "b": ("10.96.0.3",)}
    assert "a.json: clusterIP '10.96.0.999'" in faults["BadObject", "Service default/a"]


def test_of_two_objects_with_one_name_the_later_file_wins_with_a_warning(site):
    site.save("b.json", objects.service("a", "10.96.0.2"))
    assert list(site.save("a.json", objects.service("a", "10.96.0.1"))) == [
        ("DuplicateObject", "Service default/a")
    ]
    assert site.cluster_ips() == {"a": ("10.96.0.2",)}


def test_a_file_that_is_replaced_after_the_listing_is_read_whole(site):
    (site.root / "a.json").write_text("[]")
    listing = list_files(site.root)
    (site.root / "a.json").write_text(json.dumps(OBJECTS))
    content = site.folder.read(listing, site.tables)
    assert not content.faults and (Service, ("default", "web")) in [change[:2] for change in content.changes]


def test_legacy_endpoints_count_only_where_there_is_no_slice(site):
    site.save(
        "a.json",
        {"kind": "Endpoints", "metadata": {"name": "a"}, "subsets": [{"addresses": [{"ip": "1.1.1.1"}]}]},
    )
    assert [each.service for each in site.tables[EndpointSlice].values()] == ["a"]
    site.save("b.json", objects.endpoint_slice("a", []))
    assert list(site.tables[EndpointSlice]) == [("default", "a-v4")]
