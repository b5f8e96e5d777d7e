"""Plain requests to MetaServer, and the objects that these tests share."""

import itertools
import json
import sys
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.waiting import wait_for
from tests.lab.control_plane import path_of
from tests.lab.kubeedge.cloud import SYNCS
from tests.lab.sources.examples import slice_on

SERVICES, NODES, SLICES = "/api/v1/services", "/api/v1/nodes", "/apis/discovery.k8s.io/v1/endpointslices"
FAR, HERE, NEAR = "10.244.9.1", "10.244.1.1", "10.244.2.1"

_timeouts = itertools.count(1000)  # Identical watches would share one registration.


def _send(kubeedge, target):
    connection = HTTPConnection("127.0.0.1", 10550, timeout=60)
    with kubeedge.node.entered():
        connection.request("GET", target)
    return connection


def get(kubeedge, target):
    with closing(_send(kubeedge, target)) as connection:
        return json.load(connection.getresponse())


@contextmanager
def watching(kubeedge, path, selector=""):
    """Gives a list that fills with (type, name)."""
    connection = _send(kubeedge, f"{path}?watch=1&timeoutSeconds={next(_timeouts)}&labelSelector={selector}")
    sock, reply, events = connection.sock, connection.getresponse(), []

    def read():
        with suppress(OSError, HTTPException, ValueError), reply:
            for event in map(json.loads, reply):
                events.append((event["type"], event["object"]["metadata"]["name"]))

    reader = threading.Thread(target=read)
    reader.start()
    try:
        yield events
    finally:
        with suppress(OSError):
            sock.shutdown(2)
        reader.join()
        connection.close()


def start_slice_filter(kubeedge):
    """cloudcore filters slices by group only once a client has made these two requests, as EdgeMesh does."""
    get(kubeedge, "/api/v1/namespaces/default/endpoints/kubernetes")
    with watching(kubeedge, "/apis/networking.istio.io/v1alpha3/destinationrules"):
        pass


def wait_pushed(kubeedge, *manifests):
    for manifest in manifests:
        stored = kubeedge.api.request("GET", path_of(manifest))
        wait_for(
            lambda stored=stored: kubeedge.has_pushed(stored), f"the push of {stored['metadata']['name']}", 60
        )


def recorded_nodes(api):
    records = api.request("GET", f"{SYNCS}/clusterobjectsyncs")["items"]
    return {each["spec"]["objectName"] for each in records if each["spec"].get("objectKind") == "Node"}


def laptop(api, *arguments):
    return api.netns.attempt(sys.executable, "-m", "edgeproxy", *arguments, "--kubeconfig", api.kubeconfig)


def in_group(name):
    return objects.service(name, annotations={names.KUBEEDGE_TOPOLOGY: "range-nodegroup"})


def application(api):
    """As an EdgeApplication over two groups. Its first endpoint is in the other one."""
    till = slice_on("till", far=FAR, here=HERE, near=NEAR)
    api.apply(objects.node("far", "plant"), objects.node("near", "shop"), in_group("till"), till)
    return till


def legacy_of(endpoint_slice):
    """The Endpoints that the endpoints controller keeps beside a slice."""
    addresses = [
        {"ip": each["addresses"][0], **{key: each[key] for key in ("nodeName", "targetRef") if key in each}}
        for each in endpoint_slice["endpoints"]
    ]
    metadata = {"name": endpoint_slice["metadata"]["labels"][names.SERVICE_NAME]}
    subsets = [{"addresses": addresses, "ports": endpoint_slice["ports"]}]
    return {"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": subsets}
