"""A small cluster in memory: the shop has nodes a1 and a2, the factory b1, and `cloud` is in no group."""

from edgeproxy.cluster import names
from edgeproxy.cluster.records import (
    KINDS,
    Endpoint,
    EndpointSlice,
    Namespace,
    Node,
    Service,
    ServicePort,
    SlicePort,
)
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State

GROUPS = {"a1": "shop", "a2": "shop", "b1": "factory", "cloud": ""}
WEB = ("default", "web")


def on(node, address=None, **state):
    return Endpoint(address or f"10.244.{[*GROUPS, ''].index(node)}.2", node, **state)


def cluster(*endpoints, scope=None, node="a1", config=None, slice_port="http", **service):
    """The view from `node` of one Service, default/web."""
    context = State(Config(node, **(config or {})))
    service.setdefault("cluster_ips", ("10.96.0.20",))
    annotations = {} if scope is None else {names.SCOPE: scope}
    for record in (
        Namespace("default"),
        *(
            Node(name, labels={names.KUBEEDGE_GROUP: group} if group else {})
            for name, group in GROUPS.items()
        ),
        Service(*WEB, ports=(ServicePort("http", "TCP", 80),), annotations=annotations, **service),
        EndpointSlice(*WEB, service="web", ports=(SlicePort(slice_port, "TCP", 8080),), endpoints=endpoints),
    ):
        context.store.put(record)
    for kind in KINDS:
        context.store.mark_listed(kind)
    context.view.refresh()
    return context
