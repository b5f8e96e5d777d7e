"""Objects for tests that send no packets."""

from edgeproxy.lab import objects


def slice_on(service, **address_by_node):
    endpoints = [{"addresses": [address], "nodeName": node} for node, address in address_by_node.items()]
    return objects.endpoint_slice(service, endpoints)


def web(name="web", address="10.244.0.1", **settings):
    return objects.service(name, **settings), slice_on(name, here=address)
