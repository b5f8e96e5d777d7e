"""Sequences of events in a small cluster, in which names and addresses collide often."""

from hypothesis import strategies as st

from edgeproxy.cluster import names
from edgeproxy.cluster.records import (
    Endpoint,
    EndpointSlice,
    Namespace,
    Node,
    Service,
    ServicePort,
    SlicePort,
)

NODES, GROUPS, NAMESPACES, SERVICES = ("here", "n1", "n2"), ("a", "b"), ("ns1", "ns2"), ("s1", "s2")
SCOPES = ("node", "group", "group:b", "label:rack", "node,group,cluster", "group,group:b", "bad!")

one_of = st.sampled_from

nodes = st.builds(
    Node,
    one_of(NODES),
    labels=st.fixed_dictionaries({}, optional={names.KUBEEDGE_GROUP: one_of(GROUPS), "rack": one_of("12")}),
)
namespaces = st.builds(Namespace, one_of(NAMESPACES), scope=one_of((None, *SCOPES)))
services = st.builds(
    Service,
    one_of(NAMESPACES),
    one_of(SERVICES),
    cluster_ips=st.tuples(one_of(("10.96.0.1", "10.96.0.2", "10.96.0.3"))),
    external_ips=one_of(((), ("10.96.0.1",), ("192.0.2.1",))),
    ports=st.tuples(st.builds(ServicePort, st.just(""), st.just("UDP"), st.just(80), one_of((0, 30080)))),
    external_local=st.booleans(),
    annotations=one_of(
        [{}, {names.KUBEEDGE_TOPOLOGY: "range-nodegroup"}, *({names.SCOPE: each} for each in SCOPES)]
    ),
)
endpoints = st.builds(
    Endpoint,
    one_of([f"10.244.0.{number}" for number in range(6)]),
    one_of(("", *NODES)),
    ready=st.booleans(),
    serving=st.booleans(),
    terminating=st.booleans(),
)
slices = st.builds(
    EndpointSlice,
    one_of(NAMESPACES),
    one_of(("x", "y", "z")),
    service=one_of(SERVICES),
    ports=st.just((SlicePort("", "UDP", 8080),)),
    endpoints=st.lists(endpoints, max_size=5).map(tuple),
    group=one_of(("", *GROUPS)),
)

# What happens, to which record, and how many Services are recomputed before the next event.
events = st.lists(
    st.tuples(
        one_of(("put", "put", "put", "delete", "relist")),
        nodes | namespaces | services | slices,
        one_of((1, 2, 9)),
    ),
    min_size=15,
    max_size=40,
)


def play(store, verb, record):
    if verb == "put":
        store.put(record)
    elif verb == "delete":
        store.delete(type(record), record.key)
    else:
        oldest = next(iter(store.table(type(record))), record.key)  # A list that lacks one object.
        store.put(record)
        if oldest != record.key:
            store.delete(type(record), oldest)
        store.mark_listed(type(record))
