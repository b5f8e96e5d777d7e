"""The cluster under test: Services with endpoints that all answer, shaped as the controller writes them."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address

from edgeproxy.lab import objects
from tests.lab.control_plane import path_of

ENDPOINTS = 10
HOLDERS = [f"holder-{number}" for number in range(ENDPOINTS)]  # The Nodes that endpoints name.
# Each of two pods answers for every address of its range.
FARMS = {"usual": "10.128.0.0/10", "fresh": "10.192.0.0/11"}


def cluster_ip(number):
    return str(IPv4Address("10.97.0.0") + number)


def service(number, target_port=8080):
    ports = [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": target_port}]
    labels = {"app": f"svc-{number}"}
    return objects.service(f"svc-{number}", cluster_ip(number), ports=ports, labels=labels, selector=labels)


def endpoint_slice(number, farm="usual", shift=0, port=8080, count=ENDPOINTS):
    """`shift` gives the first endpoint another address."""
    first = IPv4Address(FARMS[farm].partition("/")[0]) + 1 + number * 32
    endpoints = [
        {
            "addresses": [str(first + index + (16 if shift % 2 and not index else 0))],
            "conditions": {"ready": True, "serving": True, "terminating": False},
            "nodeName": HOLDERS[index],
            "targetRef": {
                "kind": "Pod",
                "namespace": "default",
                "name": f"svc-{number}-6d4b75cb6d-{index:05x}",
                "uid": str(uuid.uuid5(uuid.NAMESPACE_DNS, f"{number}/{index}")),
            },
        }
        for index in range(count)
    ]
    ports = [{"name": "http", "protocol": "TCP", "port": port}]
    return objects.endpoint_slice(f"svc-{number}", endpoints, slice_ports=ports)


def in_parallel(api, items, write, threads=4):
    """Call `write(connection, item)` for each item."""

    def work(share):
        connection = api.connect()
        for item in share:
            write(connection, item)
        connection.close()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, [items[offset::threads] for offset in range(threads)]))


def create(api, manifests):
    in_parallel(
        api, manifests, lambda over, each: api.request("POST", path_of(each).rpartition("/")[0], each, over)
    )


def replace(api, manifest, over=None):
    api.request("PUT", path_of(manifest), manifest, over)
