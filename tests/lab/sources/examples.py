"""Objects for tests that send no packets."""

from edgeproxy.lab import objects

OLD, NEW = "10.244.0.1", "10.244.0.2"


def slice_on(service, **address_by_node):
    endpoints = [{"addresses": [address], "nodeName": node} for node, address in address_by_node.items()]
    return objects.endpoint_slice(service, endpoints)


def web(name="web", address=OLD):
    return objects.service(name), slice_on(name, here=address)


def small_cluster(api):
    api.apply(objects.node("here", "shop"), *web(), *web("doomed"))


def change(api):
    """One change of each sort, which `wait_changed` looks for."""
    api.apply(slice_on("web", here=NEW), *web("born"))
    api.delete(*web("doomed"))


def wait_changed(feed):
    for name, expected in (("web", {NEW}), ("born", {OLD}), ("doomed", None)):
        feed.wait_endpoints(name, expected)
    feed.wait(lambda: ("default", "doomed-v4") not in feed.store.slices, "the slice to go")
    feed.wait_connected()
    assert sorted(feed.deleted()) == ["doomed", "doomed-v4"]
    assert all(feed.views["web"])  # It never went blank.
