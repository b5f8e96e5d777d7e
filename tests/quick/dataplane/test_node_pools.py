"""OpenYurt's nodeport.openyurt.io/listen, as its nodeportisolation filter reads it."""

import pytest

from edgeproxy.cluster import names
from edgeproxy.cluster.records import KINDS, Namespace, Node, Service, ServicePort
from edgeproxy.dataplane.frontends import listens_in_pool
from edgeproxy.dataplane.planner import Planner
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State


def balancer(listen):
    return Service(
        "default",
        "web",
        type="LoadBalancer",
        cluster_ips=("10.96.0.5",),
        load_balancer_ips=("192.0.2.5",),
        ports=(ServicePort("", "TCP", 80, 30080),),
        external_local=True,
        health_check_node_port=30081,
        annotations={} if listen is None else {names.OPENYURT_LISTEN: listen},
    )


@pytest.mark.parametrize(
    ("listen", "pool", "expected"),
    [
        (None, "shop", True),
        ("shop", "shop", True),
        ("plant , shop", "shop", True),
        ("plant", "shop", False),
        ("", "shop", False),
        ("*", "shop", True),
        ("*,-shop", "shop", False),
        ("-plant,*", "shop", True),
        ("-plant", "shop", False),
        ("shop,-shop", "shop", True),
        ("-shop,shop", "shop", False),
        ("-*,*", "shop", False),
        ("plant", "", True),
    ],
)
def test_which_pools_listen(listen, pool, expected):
    assert listens_in_pool(balancer(listen), pool) is expected


def test_a_node_that_joins_an_excluded_pool_keeps_only_the_cluster_ip():
    context = State(Config("here"))
    planner = Planner(context, lambda: None)

    def open_ports(labels):
        for record in (Namespace("default"), balancer("-shop,*"), Node("here", labels=labels)):
            context.store.put(record)
        for kind in KINDS:
            context.store.mark_listed(kind)
        context.view.refresh()
        planner.follow_setup()
        list(planner.plan())
        checks = {("check", each.port) for each in planner.checks.values()}
        return {(each.address, each.port) for each in planner.claims.holders} | checks

    everything = {("10.96.0.5", 80), ("192.0.2.5", 80), ("", 30080), ("check", 30081)}
    assert open_ports({names.OPENYURT_POOL: "plant"}) == everything
    assert open_ports({names.OPENYURT_POOL: "shop"}) == {("10.96.0.5", 80)}
