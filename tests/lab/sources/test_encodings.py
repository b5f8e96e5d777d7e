"""Watches are protobuf and lists are JSON. A real API server shows that both give the same records."""

from msgspec import structs

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from tests.lab.sources.running import source_of

BALANCED = objects.service(
    "balanced",
    "10.96.0.20",
    "fd96::20",
    scope="group",
    labels={names.PROXY_NAME: ""},
    status={"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}, {"ip": "192.0.2.2", "ipMode": "Proxy"}]}},
    type="LoadBalancer",
    externalIPs=["192.0.2.3"],
    loadBalancerClass=names.GATEWAY,
    loadBalancerSourceRanges=["192.168.0.0/16"],
    internalTrafficPolicy="Local",
    externalTrafficPolicy="Local",
    sessionAffinity="ClientIP",
    sessionAffinityConfig={"clientIP": {"timeoutSeconds": 300}},
    publishNotReadyAddresses=True,
    trafficDistribution="PreferClose",
)
ENDPOINT = {
    "addresses": ["fd44::5"],
    "conditions": {"ready": False, "serving": False, "terminating": True},
    "hostname": "web-0",
    "nodeName": "here",
    "targetRef": {"kind": "Pod", "name": "web-0"},
    "hints": {"forZones": [{"name": "east"}], "forNodes": [{"name": "here"}]},
}
SLICE = objects.endpoint_slice(
    "balanced", [ENDPOINT, {"addresses": ["fd44::6"]}], 6, labels={names.SLICE_GROUP: "g"}
)
SLICE["metadata"]["annotations"] = {
    "endpoints.kubernetes.io/last-change-trigger-time": "2024-01-01T00:00:00Z"
}
NODE = objects.node("here") | {
    "spec": {
        "podCIDRs": ["10.244.1.0/24", "fd44:1::/64"],
        "taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}],
    },
    "status": {"addresses": [{"type": "InternalIP", "address": "192.168.1.11"}]},
}
NODE["metadata"]["annotations"] = {names.WIREGUARD: "a key and more", names.WIREGUARD_ACCEPTED: "a key"}


def test_every_field_is_the_same_from_a_watch_as_from_a_list(api, start_feed):
    watched = start_feed(api.netns, source_of(api)).wait_connected()
    alias = objects.service("alias", type="ExternalName", externalName="example.org")
    api.apply(
        BALANCED, alias, objects.service("peers", "None"), SLICE, NODE, objects.namespace("team", "node")
    )
    listed = start_feed(api.netns, source_of(api)).wait_connected()
    watched.wait(lambda: watched.tables() == listed.tables(), "both to agree")

    records = [record for table in listed.tables().values() for record in table.values()]
    records += [
        part for each in records for part in (*getattr(each, "endpoints", ()), *getattr(each, "ports", ()))
    ]
    for kind in set(map(type, records)):
        for field in structs.fields(kind):
            default = {} if callable(field.default_factory) else field.default
            assert any(getattr(each, field.name) != default for each in records if type(each) is kind), field
