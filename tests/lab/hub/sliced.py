"""Per-group Services, and the slices that the hub writes for them."""

import json

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from tests.lab.control_plane import path_of

LABEL = {names.SLICES: names.PER_GROUP}
SLICES = "/apis/discovery.k8s.io/v1/endpointslices"


def per_group(name, *cluster_ips, **more):
    return objects.service(name, *cluster_ips, labels=LABEL, **more)


def set_label(api, manifest, on):
    labels = {names.SLICES: names.PER_GROUP if on else None}
    api.request("PATCH", path_of(manifest), {"metadata": {"labels": labels}})


def written(api, service=""):
    """The addresses in each group's slice. None sends the group to the originals."""
    found = {}
    selector = f"{names.FOR_GROUP},{names.FOR_SERVICE}{service and '='}{service}"
    for each in api.request("GET", f"{SLICES}?labelSelector={selector}")["items"] or ():
        parts = json.loads(each["metadata"]["annotations"][names.GROUP_ENDPOINTS]).get("slices")
        addresses = {endpoint["addresses"][0] for part in parts or () for endpoint in part["endpoints"]}
        found[each["metadata"]["labels"][names.FOR_GROUP]] = None if parts is None else addresses
    return found
