"""Traffic between the pods of stock.yaml."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from select import select

from edgeproxy.host import netlink
from edgeproxy.lab.pace import scaled
from edgeproxy.lab.traffic import Flow, ask, who_answers
from edgeproxy.lab.waiting import wait_equal
from tests.cluster.cluster import NODES
from tests.cluster.machine import KUBE_DNS
from tests.lab.admin.operating import resolve

ADDRESS, ADDRESS6, NAME = "10.96.0.20", "fd96::20", "stock.default.svc.cluster.local"
NODE_PORT, HOST_PORT = 30080, 8081
_RTMGRP_TC = 8

# For each node, the nodes whose servers its client reaches.
ANYWHERE = {name: set(NODES) for name in NODES}
IN_GROUP = {"a1": {"a1", "a2"}, "a2": {"a1", "a2"}, "b1": {"b1"}}


class Stock:
    def __init__(self, cluster):
        self._cluster = cluster
        cluster.api.kubectl("apply", "--filename", Path(__file__).with_suffix(".yaml"))
        self._node_of = {cluster.ready_pod("app=stock", name)["metadata"]["name"]: name for name in NODES}
        self.clients = {}
        for name in NODES:
            self.find_client(name)

    def find_client(self, node):
        """Call it again once the node has rebooted."""
        self.clients[node] = self._cluster.network_of(self._cluster.ready_pod("app=till", node))

    def reached(self, client, address=ADDRESS, port=80, protocol="tcp"):
        """The nodes whose servers answer, or how the call failed."""
        return {self._node_of.get(each, each) for each in who_answers(client, address, port, protocol)}

    def wait_served(self, reach, resolver=KUBE_DNS):
        for node, expected in reach.items():
            client = self.clients[node]
            wait_equal(lambda client=client: resolve(client, NAME, resolver, timeout=0.5), [ADDRESS], 60)
            for way in ((ADDRESS, 80, "tcp"), (ADDRESS, 80, "udp"), (ADDRESS6, 80, "tcp")):
                wait_equal(lambda client=client, way=way: self.reached(client, *way), expected, 60)

    @contextmanager
    def losing_nothing(self, reader, reach, links_may_stop=False):
        """Meanwhile, on each node, every lookup and call must succeed, and one old connection must last.

        No datagram is sent twice. With `links_may_stop`, one is excused if it was sent just as a pod's link
        got or lost its qdisc, which docs/dns-kernel.md warns of.
        """
        done, stops = threading.Event(), []

        def note_stops(node):
            with self._cluster.machines[node].node.entered():
                events = netlink.subscribe(_RTMGRP_TC)
            with events:
                while not done.is_set():
                    select([events], [], [], 0.1)
                    if netlink.drain(events, lambda event: b"clsact" in event.body):
                        stops.append(time.monotonic())

        def excused(sent, kind, outcome):
            is_lost = kind != "tcp" and outcome in ("silent", None)
            return is_lost and any(abs(stop - sent) < scaled(0.1) for stop in stops)

        def keep_asking(node):
            client, rounds, lost = self.clients[node], 0, []
            while not done.wait(0.05):
                step, rounds = reader.last_command, rounds + 1
                sent = time.monotonic()
                if (addresses := resolve(client, NAME, KUBE_DNS, timeout=scaled(5))) != [ADDRESS]:
                    lost.append((node, step, sent, "dns", addresses))
                for protocol in ("tcp", "udp"):
                    sent, server = time.monotonic(), ask(client, ADDRESS, 80, protocol, timeout=5).server
                    if self._node_of.get(server) not in reach[node]:
                        lost.append((node, step, sent, protocol, server))
            print(f"{node}: {rounds} rounds of a lookup, a connection and a datagram, {len(lost)} lost")
            assert rounds
            return lost

        with ExitStack() as stack, ThreadPoolExecutor(len(reach) + len(NODES)) as threads:
            lasting = [stack.enter_context(Flow(self.clients[node], ADDRESS, 80)) for node in reach]
            before = [flow.ask(10) for flow in lasting]
            assert all(reply.server in self._node_of for reply in before), before
            noting = [threads.submit(note_stops, node) for node in NODES if links_may_stop]
            asking = [threads.submit(keep_asking, node) for node in reach]
            try:
                yield
            finally:
                done.set()
            for each in noting:
                each.result()
            lost = [loss for each in asking for loss in each.result() if not excused(*loss[2:])]
            assert not lost, "\n".join(map(str, lost[:20]))
            assert [flow.ask(10) for flow in lasting] == before
