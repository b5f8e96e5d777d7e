"""Input past a limit is refused, with its cause. perf/input_limits.py measures the memory."""

import io
import json
import tracemalloc
from asyncio import sleep

import pytest
import yaml

from edgeproxy.cluster.records import Endpoint, EndpointSlice, Service, ServicePort, SlicePort
from edgeproxy.lab import objects
from edgeproxy.sources import limits
from edgeproxy.sources.api.budget import Budget, Share
from edgeproxy.sources.api.errors import BadReplyError, TooLargeError
from edgeproxy.sources.api.framing import EventSplitter, ListSplitter
from edgeproxy.sources.api.protobuf import FrameSplitter
from edgeproxy.sources.decode import SLICES
from edgeproxy.sources.manifests.documents import read_entries
from edgeproxy.sources.manifests.errors import ManifestError
from edgeproxy.sources.manifests.folder import Folder
from tests.quick.sources.simulation import Server, reflecting
from tests.quick.sources.test_manifests import Site

EMPTY_ENDPOINTS = b'{"kind":"EndpointSlice","endpoints":[' + b"{}," * 200_000 + b"{}]}"


def test_a_yaml_list_takes_a_few_times_its_size():
    pods = [{"addresses": [f"10.0.0.{number}"], "conditions": {"ready": True}} for number in range(1, 11)]
    item = yaml.safe_dump([json.loads(json.dumps(objects.endpoint_slice("web", pods)))])
    data = f"items:\n{item * 200}kind: List\n".encode()
    list(read_entries(io.BytesIO(b"a: b"), only_json=False))  # The imports.
    tracemalloc.start()
    count = sum(1 for _ in read_entries(io.BytesIO(data), only_json=False))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200 and peak < 8 * len(data)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"a: b\n" * (4 * limits.MIB), "larger than 16 MiB; split it"),
        (lambda: b"\xff" * (22 * limits.MIB), "larger than 64 MiB"),  # As UTF-8.
        (lambda: EMPTY_ENDPOINTS, "more than 400,000 values"),
        (lambda: b'{"kind":"List","items":[' + b"{}," * 400_000 + b"{}]}", "more than 100,000 objects"),
        (lambda: b"[" + b"0," * 600_000 + b"0]", "not a Kubernetes object"),
        (
            lambda: b"a: &a {%b}\nb: [%b]" % (b",".join(b"k%d" % n for n in range(999)), b"{<<: *a}," * 500),
            "400,000",
        ),
    ],
    ids=range(6),
)
def test_a_manifest_past_a_limit_is_refused(make, cause):
    with pytest.raises(ManifestError, match=cause):
        list(read_entries(io.BytesIO(make()), only_json=False))


def test_a_file_for_which_there_is_no_room_waits_until_another_makes_some(tmp_path):
    def services(prefix):
        scope = {"edgeproxy.io/scope": "," * 100_000}
        return [objects.service(f"{prefix}{number}", annotations=scope) for number in range(10)]

    site = Site(tmp_path)
    assert not site.save("b.json", *services("b"))
    faults = site.save("a.json", *services("a"))
    assert "would take more than 64 MiB" in faults["BadManifest", str(tmp_path / "a.json")]
    assert {name[0] for name in site.cluster_ips()} == {"b"}
    assert not site.save("b.json")
    assert {name[0] for name in site.cluster_ips()} == {"a"}

    site.folder = Folder("here", memory_limit=512)
    assert not site.save("b.json", *services("b"))
    assert {name[0] for name in site.cluster_ips()} == {"a", "b"}


@pytest.mark.parametrize(("memory_limit", "mib"), [(0, 168), (128, 168), (256, 168), (1024, 672)])
def test_a_larger_memory_limit_admits_a_larger_cluster(memory_limit, mib):
    share = Share(Budget(memory_limit))
    share.listing(mib * limits.MIB)
    with pytest.raises(TooLargeError, match=f"more than {mib} MiB; raise --memory-limit"):
        share.listing(mib * limits.MIB + 1)


def test_an_object_of_too_many_values_is_refused_in_a_list_and_in_either_kind_of_watch():
    def field(number, data):
        size = len(data)
        return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + data

    event = field(1, b"ADDED") + field(2, field(1, b"k8s\0" + field(2, b"\x12\0" * 400_001)))
    for splitter, data in (
        (ListSplitter(), b'{"items":[' + EMPTY_ENDPOINTS),
        (EventSplitter(), b'{"type":"ADDED","object":%b}\n' % EMPTY_ENDPOINTS),
        (FrameSplitter(SLICES), len(event).to_bytes(4) + event),
    ):
        with pytest.raises(BadReplyError, match="more than 400,000 values"):
            list(splitter.feed(data))


@pytest.mark.parametrize(("services", "endpoints"), [(50_000, 2), (10_000, 25)])
def test_the_clusters_that_the_docs_name_are_within_the_limit(services, endpoints):
    name, uid = "checkout-12345", "0" * 36
    service = Service(
        "production",
        name,
        uid,
        "2026-01-01T00:00:00Z",
        cluster_ips=("10.96.100.100",),
        ports=(ServicePort("http", "TCP", 80),),
    )
    pods = (Endpoint("10.244.100.100", "node-12345", pod=f"{name}-6d4b75cb6d-abcde"),) * endpoints
    its_slice = EndpointSlice(
        "production", f"{name}-abcde", uid, name, 4, (SlicePort("http", "TCP", 80),), pods
    )
    assert services * (limits.memory_for((service,)) + limits.memory_for((its_slice,))) < limits.STATE_BYTES


@pytest.mark.looptime
async def test_a_cluster_that_outgrows_the_limit_leaves_the_last_state_and_is_listed_rarely():
    server = Server()
    other_kinds = Share(server.link.budget)
    other_kinds.replace(limits.STATE_BYTES - 20_000)
    async with reflecting(server):
        await sleep(1)
        for _ in range(50):  # Objects that come and go use up nothing.
            server.put(objects.service("brief"))
            server.delete(objects.service("brief"))
        server.put(*(objects.service(f"web-{number}") for number in range(30)))
        await sleep(1000)
        (problem,) = server.state.problems
        assert "would take more than" in problem.message
        assert 10 < len(server.services()) < 20 and len(server.times("list")) == 4
        other_kinds.replace(0)
        await sleep(310)
        assert len(server.services()) == 30 and not server.reasons()
