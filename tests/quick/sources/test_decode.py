"""Objects to records."""

import ipaddress
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.cluster import names
from edgeproxy.cluster.records import PROTOCOLS, Endpoint, Namespace, Node, Service, ServicePort, SlicePort
from edgeproxy.lab import objects
from edgeproxy.sources.addresses import canonical_address, canonical_cidr
from edgeproxy.sources.decode import ENDPOINTS, SLICES, record_from_manifest, resource_of

SERVICE = objects.service(
    "web",
    "10.96.0.020",
    "FD96:0::1",
    scope="group",
    annotations={"unrelated": "x"},
    labels={names.PROXY_NAME: "", "app": "web"},
    status={
        "loadBalancer": {
            "ingress": [{"ip": "1.1.1.1"}, {"ip": "2.2.2.2", "ipMode": "Proxy"}, {"hostname": "x"}]
        }
    },
    type="LoadBalancer",
    ports=[{"port": "80", "nodePort": 30080}],
    externalIPs=["", "nonsense", "::ffff:3.3.3.3"],
    loadBalancerSourceRanges=[" 10.1.2.3/8 ", "nonsense"],
    externalTrafficPolicy="Local",
    healthCheckNodePort=30081,
    sessionAffinity="ClientIP",
)
SLICE = objects.endpoint_slice(
    "web",
    [
        {
            "addresses": ["10.0.0.1", "10.0.0.9"],
            "conditions": None,
            "targetRef": {"kind": "Node", "name": "n"},
        },
        {"addresses": ["10.0.0.2"], "conditions": {"ready": False}, "hints": {"forZones": [{"name": "z"}]}},
        {
            "addresses": ["10.0.0.3"],
            "nodeName": "n",
            "hostname": "h",
            "targetRef": {"kind": "Pod", "name": "p"},
        },
        {"addresses": []},
        {"addresses": ["fd00::1"]},
    ],
    slice_ports=[{"port": 80}, {"name": "none"}, {"name": "large", "port": 65536}],
)
NODE = objects.node("n") | {
    "spec": {"podCIDR": "10.244.1.7/24", "taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]},
    "status": {
        "addresses": [
            {"type": "ExternalIP", "address": "9.9.9.9"},
            {"type": "Hostname", "address": "n"},
            {"type": "InternalIP", "address": "192.168.1.1"},
        ]
    },
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("010.001.000.009", "10.1.0.9"),
        ("::FFFF:10.0.0.01", "10.0.0.1"),
        ("::ffff:a00:1", "10.0.0.1"),
        (" FD00:0:0::0001 ", "fd00::1"),
        *(
            (bad, None)
            for bad in ("", "1.2.3", "1.2.3.256", "1.2.3.4\0", "fe80::1%eth0", "1.2.3.\u0664", "1.2.3.4;x")
        ),
    ],
)
def test_addresses(text, expected):
    assert canonical_address(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("010.1.2.3/08", "10.0.0.0/8"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ("fd00::1/64", "fd00::/64"),
        *((bad, None) for bad in ("10.0.0.0", "10.0.0.0/33", "10.0.0.0/-1", "::ffff:1.0.0.0/8", "/8")),
    ],
)
def test_cidrs(text, expected):
    assert canonical_cidr(text) == expected


def test_service():
    assert record_from_manifest(SERVICE) == Service(
        "default",
        "web",
        type="LoadBalancer",
        cluster_ips=("10.96.0.20", "fd96::1"),
        ports=(ServicePort("", "TCP", 80, 30080),),
        external_ips=("3.3.3.3",),
        load_balancer_ips=("1.1.1.1",),
        source_ranges=("10.0.0.0/8",),
        external_local=True,
        health_check_node_port=30081,
        affinity_seconds=10800,
        labels={names.PROXY_NAME: ""},
        annotations={names.SCOPE: "group"},
    )


def test_headless_and_external_name_services_have_no_cluster_ip():
    assert record_from_manifest(objects.service("web", "None")).headless
    external = record_from_manifest(
        objects.service("web", "10.96.0.1", type="ExternalName", externalName="x.y")
    )
    assert (external.cluster_ips, external.headless, external.external_name) == ((), False, "x.y")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"clusterIP": "10.96.0.300"}, "clusterIP '10.96.0.300'"),
        ({"clusterIPs": ["10.0.0.1", "10.0.0.2"]}, "two addresses of one family"),
        ({"ports": [{"port": 70000}]}, "port 70000"),
        ({"ports": [{"port": 80, "protocol": "ICMP"}]}, "protocol 'ICMP'"),
        ({"ports": "80"}, "spec.ports"),
        ({"internalTrafficPolicy": "local"}, "not one of Cluster, Local"),
        ({"loadBalancerSourceRanges": ["nonsense"]}, "loadBalancerSourceRanges"),
    ],
)
def test_an_unusable_service_is_named_with_its_cause(spec, cause):
    with pytest.raises(ValueError, match=f"Service web: .*{cause}"):
        record_from_manifest(objects.service("web", **spec))


def test_slice():
    item = SLICES.decode(json.dumps(SLICE).encode())
    assert item.records[0].ports == (SlicePort("", "TCP", 80),)
    assert item.records[0].endpoints == (
        Endpoint("10.0.0.1"),
        Endpoint("10.0.0.2", ready=False, zone_hints=("z",)),
        Endpoint("10.0.0.3", "n", hostname="h", pod="p"),
    )
    assert item.fault == "endpoint 'fd00::1' is not an IPv4 address; it is left out, with 1 more"
    assert record_from_manifest(SLICE | {"addressType": "FQDN"}) is None


def test_legacy_endpoints_become_a_slice_for_each_subset_and_family():
    subset = {"addresses": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}], "notReadyAddresses": [{"ip": "10.0.0.2"}]}
    four, six = ENDPOINTS.decode(
        json.dumps({"metadata": {"name": "web"}, "subsets": [subset]}).encode()
    ).records
    assert four.endpoints == (Endpoint("10.0.0.1"), Endpoint("10.0.0.2", ready=False, serving=False))
    assert (six.family, six.service, four.key != six.key) == (6, "web", True)


def test_node_and_namespace():
    labels = {"kubernetes.io/hostname": "n"}
    assert record_from_manifest(NODE) == Node(
        "n", "", labels, ("192.168.1.1", "9.9.9.9"), ("10.244.1.0/24",), True
    )
    assert record_from_manifest(objects.namespace("team", "")) == Namespace("team", scope="")


def test_a_namesake_from_another_group_is_no_service():
    assert record_from_manifest(SERVICE | {"apiVersion": "serving.knative.dev/v1"}) is None


def test_what_repeats_is_shared():
    first, second = (
        record_from_manifest(SLICE | {"endpoints": [{"addresses": ["10.0.0.1"], "nodeName": "node-1"}]})
        for _ in "12"
    )
    assert first.ports is second.ports and first.endpoints[0].node is second.endpoints[0].node


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def mutated(value, data):
    if not (value and isinstance(value, dict | list)) or data.draw(st.integers(0, 5)) == 5:
        return data.draw(JUNK)
    copy = value.copy()
    where = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[where] = mutated(value[where], data)
    return copy


@given(st.sampled_from([SERVICE, SLICE, NODE]), st.data())
def test_whatever_is_changed_the_records_keep_their_promises(manifest, data):
    item = resource_of("v1", manifest["kind"]).decode(json.dumps(mutated(manifest, data)).encode())
    assert item.records is not None or item.fault
    for record in item.records or ():
        addresses = [each.address for each in getattr(record, "endpoints", ())]
        for field in ("cluster_ips", "external_ips", "load_balancer_ips", "addresses"):
            addresses += getattr(record, field, ())
        assert all(str(ipaddress.ip_address(each)) == each for each in addresses)
        assert all(
            0 < each.port < 65536 and each.protocol in PROTOCOLS for each in getattr(record, "ports", ())
        )
