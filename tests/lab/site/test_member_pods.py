"""Members learn each other's renumbered and gone pods, while the slices stay as they were."""

import socket
from contextlib import ExitStack

import pytest

from edgeproxy.lab import cni, objects
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.pace import scaled
from edgeproxy.lab.traffic import REFUSED, Flow, ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.site import memory
from edgeproxy.site.ip import MAX_TTL, MEMBER_PORT
from edgeproxy.site.pods import messages, statement
from tests.lab import release
from tests.lab.admin.operating import report
from tests.lab.kernel_dns.privilege import needs_root
from tests.lab.kernel_dns.test_on_a_node import frozen, wait_for_filter
from tests.lab.loss import lossy
from tests.lab.site.group import Group, cut, peer_of, reaches, status_of, wait_until_ready
from tests.lab.untidy.firewalls import FIREWALLS
from tests.lab.untidy.test_dns import remedy
from tests.lab.wireguard.world import World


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

    def swap_pods(self):
        """With no reboot."""
        numbers = [int(self.pods[name].ip4.rpartition(".")[2]) for name in ("db", "web")]
        for pod in self.pods.values():
            cni.stop_pod(pod)
        wait_equal(lambda: self.answers()[2], "NXDOMAIN")
        self.start_pods(web=numbers[0], db=numbers[1])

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


def answer(host, said, nonce=None):
    """The next question, as an agent would."""
    with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, MAX_TTL)
        sock.bind(("", MEMBER_PORT))
        sock.settimeout(scaled(20))
        while True:
            datagram, asker = sock.recvfrom(2000)
            if question := messages.read_ask(datagram):
                for tell in messages.answer(
                    question._replace(nonce=nonce or question.nonce), b"version1", said
                ):
                    sock.sendto(tell.encode(), asker)
                return


@pytest.mark.parametrize("behind_a_router", [False, True])
def test_only_the_member_itself_is_believed(lab, behind_a_router):
    shop = Group(lab, "shop", "a")
    (a,), b = shop.nodes, (lab.site("yard") if behind_a_router else shop.site).node("b")
    shop.source.apply(objects.node(b, "shop"))
    pod = b.pod("web")
    name = shop.service(pod, headless=True)
    moved = statement.pack({("default", "web"): (f"{b.pod_prefixes[0]}9",)})
    # As a hostPort does. So the pod sees each question, and its answer has the node's address.
    to_pod = f"type nat hook prerouting priority -100; udp dport {MEMBER_PORT} dnat to {pod.ip4};"
    b.nft(f"table ip portmap {{ chain in {{ {to_pod} }}; }}")
    shop.start(a)
    shop.wait_until_acquainted(a)
    for _ in range(3):
        answer(pod, moved)
    b.nft("delete table ip portmap")
    b.run("conntrack", "-F")
    for _ in range(2):
        answer(b, moved, nonce=b"a guess!")
    assert (peer_of(a, b).pods, lookup(a, name.name)) == ("silent", pod.ip4)
    answer(b, moved)
    wait_equal(lambda: lookup(a, name.name), f"{b.pod_prefixes[0]}9")


@needs_root
def test_the_kernels_answers_follow_over_ipv6_alone(lab):
    shop = Shop(lab, "a b")
    for node in shop.nodes:
        manifest = objects.node(node, "shop")
        del manifest["status"]["addresses"][0]
        shop.source.apply(manifest)
    agents = [
        node.start_agent(*shop.source.agent_flags, *shop.flags, "--dns-kernel=on") for node in shop.nodes
    ]
    wait_until_ready(*agents)
    wait_for_filter(shop.a, shop.client.port)
    shop.swap_pods()

    def from_kernel():
        with frozen(agents[0]):
            return lookup(shop.client, shop.db_name.name, timeout=0.2)

    wait_equal(from_kernel, shop.pods["db"].ip4)


@pytest.mark.long
@pytest.mark.parametrize("routed", [True, False])
def test_members_that_need_a_relay_talk_through_it(lab, routed):
    shop = Shop(lab, "a b c", routed=routed)
    shop.start()
    shop.wait_until_acquainted()
    with cut(shop.a, shop.b):
        wait_equal(lambda: peer_of(shop.a, shop.b).relay, "c")
        shop.swap_pods()
        shop.wait_until_right()


@pytest.mark.long
@pytest.mark.parametrize("name", FIREWALLS)
def test_a_blocked_port_does_no_harm_and_the_doctors_rule_opens_it(lab, name):
    shop = Shop(lab, "a b")
    a, b = shop.nodes
    wall = FIREWALLS[name](b)
    wall.let_pods_be_routed()
    shop.start()
    shop.wait_until_told(b, a)
    a.reboot()
    shop.client = cni.start_pod(a, "client")
    shop.start(a)
    shop.wait_until_right()
    assert (peer_of(a, b).pods, status_of(a).problems) == ("silent", [])

    def findings():
        return [each for each in report(b, "doctor")["findings"] if each["check"] == "member-port"]

    wall.run(remedy(*findings()))
    shop.swap_pods()
    shop.wait_until_right()
    assert [each["result"] for each in findings()] == ["ok"]


@pytest.mark.long
@pytest.mark.parametrize("order", ["a b", "b a"])
def test_a_lossy_shop_loses_power_offline_and_then_the_cloud_catches_up(lab, api, order):
    shop = Shop(lab, "a b", source=api)
    a, b = shop.nodes
    shop.start()
    shop.wait_until_told(a, b)
    shop.wait_until_right()
    wait_for(lambda: all((node.state_dir / "cache.db").exists() for node in shop.nodes), "the caches")
    shop.site.cut_uplink()
    for service, pod in ((shop.web, "web"), (shop.db, "db"), (shop.db_name, "db")):
        service.back(shop.pods[pod], ready=False)
    for node in shop.nodes:
        node.reboot()
    shop.client = cni.start_pod(a, "client")
    shop.start_pods(web=3, db=2)
    with lossy(a, 20):
        for name in order.split():
            shop.start(getattr(shop, name))
        wait_equal(lambda: peer_of(a, b).pods, "believed")
    shop.wait_until_right()

    right = shop.answers()
    shop.site.restore_uplink()
    wait_for(lambda: shop.answers() != right or "calls it unready" in shop.explain(shop.db), "the cloud", 60)
    for service, pod in ((shop.web, "web"), (shop.db, "db"), (shop.db_name, "db")):
        assert shop.answers() == right
        service.back(shop.pods[pod])
    wait_for(lambda: shop.answers() != right or "Pod db" not in shop.explain(shop.db_name), "the slices")
    assert shop.answers() == right


@pytest.mark.long
@pytest.mark.parametrize("routed", [True, False])
def test_under_wireguard_all_they_talk_only_inside_it_and_need_no_uplink(lab, api, routed):
    world = World(lab, api, mode="all", routed=routed)
    shop = Shop(lab, "a b", *world.flags, source=api, routed=routed)
    a, b = shop.nodes
    seen = f"chain seen {{ type filter hook forward priority 0; udp dport {MEMBER_PORT} counter; }}"
    lab.router.nft(f"table bridge clear {{ {seen}; }}")
    world.start()
    shop.start()
    shop.wait_until_told(a, b)
    shop.wait_until_right()
    shop.site.cut_uplink()
    shop.swap_pods()
    shop.wait_until_right()

    for agent in shop.agents.values():
        agent.stop()
    for node in shop.nodes:
        node.reboot()
    shop.client = cni.start_pod(a, "client")
    shop.start_pods(web=7, db=3)
    shop.start()
    shop.wait_until_right()
    assert "counter packets 0 " in lab.router.run("nft", "list", "table", "bridge", "clear")
