"""Very many Services, for edgeproxy alone."""

import base64
import http.client
import json
import uuid

from perf import services, workload
from perf.bench import Bench

_AT_ONCE = 40  # Services. etcd takes 128 operations in a transaction.


def _small(number):
    return workload.service(number), workload.endpoint_slice(number, count=2)


def _stored(number, make):
    """By key. The API server reads JSON from etcd as well as its own encoding."""
    service, endpoints = make(number)
    name, address = service["metadata"]["name"], workload.cluster_ip(number)
    labels = {
        "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
        "ipaddress.kubernetes.io/ip-family": "IPv4",
    }
    allocation = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "IPAddress",
        "metadata": {"name": address, "labels": labels},
        "spec": {"parentRef": {"resource": "services", "namespace": "default", "name": name}},
    }
    for each in (service, endpoints, allocation):
        each["metadata"] |= {"uid": str(uuid.uuid4()), "creationTimestamp": "2026-01-01T00:00:00Z"}
    return {
        f"ipaddresses/{address}": allocation,
        f"services/specs/default/{name}": service,
        f"endpointslices/default/{endpoints['metadata']['name']}": endpoints,
    }


def grow(bench, size, make=_small):
    """Straight into etcd, since the API is far slower. `make` gives a Service and its slice."""

    def encoded(text):
        return base64.b64encode(text.encode()).decode()

    bench.results.say(f"Growing the cluster to {size} Services")
    bench.api.apiserver.kill()
    etcd = http.client.HTTPConnection("127.0.0.1", 2379)
    with bench.api.netns.entered():
        etcd.connect()
    for start in range(bench.size, size, _AT_ONCE):
        puts = [
            {"requestPut": {"key": encoded(f"/registry/{key}"), "value": encoded(json.dumps(value))}}
            for number in range(start, min(start + _AT_ONCE, size))
            for key, value in _stored(number, make).items()
        ]
        etcd.request("POST", "/v3/kv/txn", json.dumps({"success": puts}))
        reply = etcd.getresponse().read()
        if b'"succeeded":true' not in reply:
            raise RuntimeError(reply)
    etcd.close()
    bench.api.start_apiserver()
    bench.size = size


def measure(results, quick, sizes):
    bench = Bench(results, quick)
    try:
        for size in sizes:
            grow(bench, size)
            services.start_alone(bench, "scale")
    finally:
        bench.close()
