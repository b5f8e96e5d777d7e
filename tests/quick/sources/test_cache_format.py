"""The format is a promise. `cache-format-1.db` was written by release 0.1.0: never write it again."""

import random
from pathlib import Path

from edgeproxy.cluster.records import (
    Endpoint,
    EndpointSlice,
    Namespace,
    Node,
    Service,
    ServicePort,
    SlicePort,
)
from edgeproxy.sources.cache.file import CacheFile, Header, UnusableError

FIXTURE = Path(__file__).with_name("cache-format-1.db")
HEADER = Header("till-1", frozenset({"0123456789abcdef0123456789abcdef"}), 1_700_000_000.5)
RECORDS = [  # Every field differs from its default somewhere, so that none can be renamed unnoticed.
    EndpointSlice(
        namespace="shop",
        name="web-x7k2p",
        uid="uid-1",
        service="web",
        family=6,
        ports=(SlicePort("http", "TCP", 8080),),
        endpoints=(
            Endpoint("fd44::5", "till-1", False, False, True, "web-0", "web-0", ("east",), ("till-1",)),
        ),
        group="shop-7",
        changed_at=1_699_999_999.0,
    ),
    Namespace("shop", "uid-2", "group"),
    Node(
        "till-1",
        "uid-3",
        {"apps.kubeedge.io/belonging-to": "shop-7"},
        ("192.168.1.11",),
        ("fd44::/64",),
        True,
    ),
    Service("shop", "db", type="ExternalName", headless=True, external_name="db.example.org"),
    Service(
        namespace="shop",
        name="web",
        uid="uid-4",
        created="2023-11-14T22:13:20Z",
        type="LoadBalancer",
        cluster_ips=("fd96::20",),
        ports=(ServicePort("http", "TCP", 80, 30080),),
        external_ips=("192.0.2.1",),
        load_balancer_ips=("192.0.2.2",),
        load_balancer_class="edgeproxy.io/gateway",
        source_ranges=("192.168.0.0/16",),
        internal_local=True,
        external_local=True,
        health_check_node_port=30081,
        affinity_seconds=10800,
        publish_not_ready=True,
        traffic_distribution="PreferClose",
        labels={"service.kubernetes.io/service-proxy-name": "other"},
        annotations={"edgeproxy.io/scope": "node,group"},
    ),
]


def read(data, tmp_path):
    (tmp_path / "cache.db").write_bytes(data)
    return CacheFile(tmp_path / "cache.db").read(HEADER)


def test_format_1_opens(tmp_path):
    assert read(FIXTURE.read_bytes(), tmp_path) == (HEADER, RECORDS)


def test_damage_is_found_or_harmless(tmp_path):
    sound, draw, refused = FIXTURE.read_bytes(), random.Random(1), 0
    used = [offset for offset, byte in enumerate(sound) if byte or offset < 120]
    for offset in [*range(120), *draw.sample(used, 400)]:
        damaged = bytearray(sound)
        damaged[offset] ^= 1 << draw.randrange(8)
        try:
            assert read(damaged, tmp_path) == (HEADER, RECORDS)
        except UnusableError:
            refused += 1
    assert refused > 200
