"""Members learn each other's renumbered and gone pods, while the slices stay as they were."""

import socket
from contextlib import ExitStack

from edgeproxy.lab import cni
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.traffic import REFUSED, Flow, ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.site import memory
from tests.lab import release
from tests.lab.site.group import Group, peer_of, reaches


class Shop(Group):
    """`web` and `db` run on b, each behind a Service. `db` has a headless one too."""

    def __init__(self, lab, nodes, *flags, **settings):
        super().__init__(lab, "shop", nodes, *flags, **settings)
        self.a, self.b = self.nodes[:2]
        self.client = cni.start_pod(self.a, "client", 2)
        self.pods = {name: cni.start_pod(self.b, name, at) for name, at in (("web", 2), ("db", 3))}
        self.web = self.service(self.pods["web"], scope="group", sessionAffinity="ClientIP")
        self.db = self.service(self.pods["db"], scope="group")
        self.db_name = self.service(self.pods["db"], scope="group", headless=True)

    def wait_until_told(self, listener, speaker):
        wait_equal(lambda: peer_of(listener, speaker).pods, "believed")
        saved = lambda: memory.load(listener.state_dir, listener.name).pods  # noqa: E731
        wait_for(lambda: speaker.name in saved().members, "the listener to note it")

    def start_pods(self, **numbers):
        self.pods |= {name: cni.start_pod(self.b, name, at) for name, at in numbers.items()}

    def answers(self):
        """Who answers each Service, over both families and protocols, and what the headless name gives."""
        return (
            *(
                {
                    ask(self.client, address, 80, protocol, 0.3).server
                    for address in (service.ip4, service.ip6)
                    for protocol in ("tcp", "udp")
                }
                for service in (self.web, self.db)
            ),
            lookup(self.client, self.db_name.name),
        )

    def wait_until_right(self):
        """And until then, nobody but the right pod answers."""

        def answers():
            web, db, name = self.answers()
            assert "db" not in web and "web" not in db and name != self.pods["web"].ip4
            return web, db, name

        wait_equal(answers, ({"web"}, {"db"}, self.pods["db"].ip4))

    def explain(self, service):
        return self.a.run("edgeproxy", "explain", f"default/{service.name}", "--state-dir", self.a.state_dir)


NOBODY = ({REFUSED}, {REFUSED}, "NXDOMAIN")


def test_a_members_reboot_swaps_two_pods(lab):
    shop = Shop(lab, "a b c")
    a, b, c = shop.nodes
    shop.start(c, env=release.environment(lab))
    old = shop.service(cni.start_pod(c, "old"), scope="group")
    shop.start(a, b)
    shop.wait_until_acquainted(a)
    shop.wait_until_told(a, b)
    shop.wait_until_right()

    with ExitStack() as stack:
        steady = stack.enter_context(Flow(shop.client, shop.db.ip4, 80, "udp"))
        assert steady.ask().server == "db"
        b.unplug()
        connecting = stack.enter_context(shop.client.socket(socket.AF_INET, socket.SOCK_STREAM))
        connecting.setblocking(False)
        connecting.connect_ex((shop.db.ip4, 80))
        half_open = ("-p", "tcp", "--sport", str(connecting.getsockname()[1]))
        assert f"dst={shop.client.ip4} sport=8080" in a.run("conntrack", "-L", *half_open)
        wait_equal(lambda: peer_of(a, b).pods, "doubted")
        b.reboot()
        shop.start_pods(web=3)  # At db's address, and before the agent.
        wait_equal(lambda: peer_of(a, b).health, "alive")
        assert shop.answers() == NOBODY
        assert steady.ask().server == REFUSED
        assert "may have rebooted" in shop.explain(shop.db)

        shop.start(b)
        reaches(shop.client, shop.web.ip4, "web")
        assert shop.answers()[1:] == NOBODY[1:]
        assert "its pod is gone" in shop.explain(shop.db)
        assert f"dst={shop.client.ip4} sport=8080" not in a.run("conntrack", "-L", *half_open)

        shop.start_pods(db=2)
        shop.wait_until_right()
        wait_equal(lambda: steady.ask(0.3).server, "db")
    explained = " ".join(shop.explain(shop.db).split())
    assert f"Pod db on b is at {shop.pods['db'].ip4} the agent on that node" in explained

    # Release 0.1 tells nothing, and loses nothing by that.
    assert peer_of(a, c).pods == "silent"
    reaches(shop.client, old.ip4, "old")

    # The next agent starts from the corrections, and the slices end them, with b's agent stopped.
    shop.agents[b].stop()
    shop.agents[a].stop()
    shop.start(a)
    assert shop.answers() == ({"web"}, {"db"}, shop.pods["db"].ip4)
    cni.stop_pod(shop.pods["db"])
    shop.start_pods(db=9)
    for service in (shop.db, shop.db_name):
        service.back(shop.pods["db"])
    shop.wait_until_right()
    assert "Pod db" not in shop.explain(shop.db)


def test_unrouted_nodes_all_reboot_and_the_listener_is_first(lab):
    shop = Shop(lab, "a b", routed=False)
    a, b = shop.nodes
    shop.start()
    shop.wait_until_told(a, b)
    shop.wait_until_right()

    for node in shop.nodes:
        node.reboot()
    shop.client = cni.start_pod(a, "client", 3)
    shop.start_pods(web=3, db=2)
    shop.start(a)
    assert shop.answers() == NOBODY
    assert "this node's own reboot" in shop.explain(shop.web)
    shop.start(b)
    shop.wait_until_right()

    cni.stop_pod(shop.pods["db"])
    wait_equal(lambda: shop.answers()[1:], NOBODY[1:])
