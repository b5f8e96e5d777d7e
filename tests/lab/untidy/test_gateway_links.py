"""A gateway's holder is a member that can serve the address's LAN, whatever links the members have."""

import json

import pytest

from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_equal, wait_for
from tests.lab.site.gateways import gateway, holders, link_with, one_holder, status_of_gateway
from tests.lab.site.group import Group, links_of, problems_of, reaches, unplugged
from tests.lab.untidy.detection import detected
from tests.lab.untidy.firewalls import FIREWALLS
from tests.lab.untidy.links import Cable, Lan, filter_only_the_pod_bridge, kernel_has, reshape

FLAGS = ("--gateway-cidr", "192.168.0.0/16,10.0.0.0/12,fd00::/11")
HOME = ("192.168.1.100", "fd00:1::100")
NO_LINK = ("ineligible", "this node has no link on its LAN")


def entries(*addresses):
    return ",".join(f"*={address}" for address in addresses)


def served_by(group, node, client, addresses):
    for address in addresses:
        wait_equal(lambda: holders(group.nodes, address), [node], 30)  # noqa: B023
        reaches(client, address, group.pod, seconds=10)  # Before a neighbour cache would expire.


@pytest.fixture(scope="module")
def plant():
    """`a` and `b` have a link to the machines' LAN, under different names, and `c` has none."""
    with Lab() as lab:
        group = Group(lab, "plant", "a b c", *FLAGS)
        a, b, c = group.nodes
        group.machines = Lan(lab, 2)
        group.cables = {a: group.machines.plug(a, "eth1", 11), b: group.machines.plug(b, "enp2s0", 12)}
        # As is usual with several links: each answers for its own addresses only.
        for node in (a, b):
            node.sysctl({"net.ipv4.conf.all.arp_ignore": 1})
        group.robot, group.till = group.machines.outsider("robot"), group.site.outsider("till")
        group.pod, group.addresses = c.pod("pod"), group.machines.addresses(100)
        gateway(group, entries(*group.addresses, *HOME), group.pod)
        group.label(a, gateway="true")
        group.start()
        group.wait_until_acquainted()
        yield group


@pytest.mark.xdist_group("gateway-plant")
class TestASecondLan:
    @pytest.fixture(autouse=True)
    def at_rest(self, plant):
        served_by(plant, plant.nodes[0], plant.robot, plant.addresses)
        served_by(plant, plant.nodes[0], plant.till, HOME)

    def test_a_lost_cable_moves_only_the_addresses_of_its_lan(self, plant):
        a, b, c = plant.nodes
        assert one_holder([a, b], plant.addresses[0]) is a
        plant.cables[a].pull()
        served_by(plant, b, plant.robot, plant.addresses)
        assert status_of_gateway(a, plant.addresses[0]) == ("ineligible", "eth1 has no carrier")
        assert [holders(plant.nodes, address) for address in HOME] == [[a], [a]]
        plant.cables[b].pull()
        for address in plant.addresses:
            wait_equal(lambda: holders(plant.nodes, address), [])  # noqa: B023
            assert status_of_gateway(c, address) == NO_LINK
        assert not any(problems_of(node, "GatewayRefused") for node in plant.nodes)
        for cable in plant.cables.values():
            cable.mend()

    def test_a_cut_that_leaves_the_carrier_is_noticed(self, plant):
        a, b, _ = plant.nodes
        plant.cables[a].cut_beyond_the_carrier()
        served_by(plant, b, plant.robot, plant.addresses)
        plant.cables[a].mend()

    def test_a_holder_that_the_others_cannot_hear_gives_way(self, plant):
        a, b, _ = plant.nodes
        with unplugged(a):
            served_by(plant, b, plant.robot, plant.addresses)
            assert status_of_gateway(a, plant.addresses[0])[1].startswith("this node cannot hear b")
        plant.wait_until_acquainted()

    def test_links_come_late_and_go(self, plant):
        a, b, c = plant.nodes
        cameras = Lan(plant.lab, 3)
        camera, addresses = cameras.outsider("camera"), cameras.addresses(101)
        service = gateway(plant, entries(*addresses), plant.pod)
        wait_for(lambda: status_of_gateway(c, addresses[0]), "the claim")
        adapter = cameras.plug(c, "usb0", 13)
        served_by(plant, c, camera, addresses)
        assert {status_of_gateway(node, address) for node in (a, b) for address in addresses} == {NO_LINK}
        adapter.remove()
        wait_equal(lambda: {status_of_gateway(c, address) for address in addresses}, {NO_LINK})
        cameras.plug(b, "usb7", 12)
        served_by(plant, b, camera, addresses)
        plant.source.delete(service.manifest)


def test_the_last_member_serves_a_second_lan_with_no_carrier_to_the_others(lab):
    """Two machines joined by a cable of their own. When one is switched off, the other loses its carrier."""
    pair = Group(lab, "pair", "a b", *FLAGS)
    (a, b), shop = pair.nodes, Lan(lab, 2)
    cables = [shop.plug(node, "eth1", number) for number, node in enumerate(pair.nodes, 11)]
    pair.pod, till, addresses = b.pod("pod"), shop.outsider("till"), shop.addresses(100)
    gateway(pair, entries(*addresses), pair.pod)
    pair.label(a, gateway="true")
    pair.start()
    served_by(pair, a, till, addresses)
    pair.agents[a].kill()
    cables[0].remove()
    lab.router.ip(f"link set {b.port} down")
    served_by(pair, b, till, addresses)


def test_the_named_link_is_used_where_no_subnet_settles_it(lab):
    kiosk = Group(lab, "kiosk", "k", *FLAGS, "--gateway-link", "lan0")
    (node,), shop = kiosk.nodes, Lan(lab, 2)
    kiosk.pod, till, foreign = node.pod("pod"), shop.outsider("till"), ("10.9.0.100", "fd10:9::100")
    till.ip(*(f"route add {address} dev eth0" for address in foreign))
    # A second cable to the node's own LAN answers its questions too, and is no stranger.
    Cable(node, "eth1", node.bridge)
    gateway(kiosk, entries(*foreign, *HOME), kiosk.pod)
    kiosk.start()
    served_by(kiosk, node, kiosk.site.outsider("office"), HOME)
    assert "lacks the link lan0" in status_of_gateway(node, foreign[0])[1]
    shop.plug(node, "lan0")
    wait_equal(lambda: status_of_gateway(node, foreign[0])[1], "lan0 has no IPv4 address of its own")
    node.ip("address add 10.2.0.11/24 dev lan0", "address add fd10:2::11/64 dev lan0 nodad")
    served_by(kiosk, node, till, foreign)
    assert [link_with(node, each) for each in (*foreign, *HOME)] == ["lan0", "lan0", "eth0", "eth0"]


def test_a_gateway_address_never_passes_for_the_nodes(lab):
    kiosk = Group(lab, "kiosk", "k", *FLAGS)
    (node,), till = kiosk.nodes, kiosk.site.outsider("till")
    kiosk.pod, far = node.pod("pod"), ("198.51.100.1", "2001:db8::1")
    # For a route with no router, the kernel takes the link's first address as the source.
    till.ip(*(f"address add {address} dev eth0" for address in far))
    till.serve()
    gateway(kiosk, entries(*HOME), kiosk.pod)
    before = detected(node)
    kiosk.start()

    def check():
        served_by(kiosk, node, till, HOME)
        wait_equal(lambda: detected(node), before)
        node.ip(*(f"route replace {address} dev eth0" for address in far))
        for address in (*far, till.ip4, till.ip6):
            assert ask(node, address, 8080, timeout=5).client in (node.ip4, node.ip6)

    check()
    renew = (f"address delete {node.ip4}/24 dev eth0", f"address add {node.ip4}/24 dev eth0")
    router = "route replace default via 192.168.1.1"
    node.ip(*renew, router)
    check()
    # While the lease is away, the gateway address would be the only one to choose.
    node.ip(renew[0])
    wait_equal(lambda: holders([node], HOME[0]), [])
    node.ip(renew[1], router)
    check()
    # flannel prefers a permanent address to one from DHCP, unless it is deprecated.
    (link,) = json.loads(node.run("ip", "-j", "address", "show", "to", HOME[0], "dev", "eth0"))
    assert any(each.get("deprecated") for each in link["addr_info"])
    # With no agent and no peer, both are still answered.
    kiosk.agents[node].stop()
    till.ip("neigh flush all")
    served_by(kiosk, node, till, HOME)
    kiosk.start()
    check()


def hold_in_turn(park, till, links):
    gateway(park, entries(*HOME), park.pod)
    park.label(park.nodes[0], gateway="true")
    park.start()
    for node in park.nodes:
        park.label(node, gateway="true")
        served_by(park, node, till, HOME)
        assert {link_with(node, address) for address in HOME} == {links[node]}
        assert one_holder(park.nodes, HOME[0]) is node
        park.label(node)


@pytest.mark.parametrize("shapes", ["bridge macvlan two-links", "vlan bond"])
def test_each_shape_of_link_holds_it_in_turn(lab, shapes):
    if shapes == "vlan bond" and not (kernel_has("vlan") and kernel_has("bond")):
        pytest.skip("this kernel has no VLANs or no bonds")
    park = Group(lab, "park", shapes, *FLAGS)
    links = {node: reshape(node, node.name) for node in park.nodes}
    filter_only_the_pod_bridge(park.nodes[0])
    if "macvlan" in shapes:
        # Its parent answers ARP too, as Wi-Fi does beside a cable, and here that answer has won.
        bridged, twice = park.nodes[:2]
        for other in (bridged, park.nodes[2]):
            mac = links_of(twice)["eth0"]["address"]
            other.ip(f"neigh replace {twice.ip4} lladdr {mac} dev {links[other]} nud reachable")
    park.pod, till = park.nodes[-1].pod("pod"), park.site.outsider("till")
    hold_in_turn(park, till, links)


def test_the_gateway_works_behind_real_firewalls(lab):
    park = Group(lab, "park", "ufw firewalld", *FLAGS)
    walls = [FIREWALLS[node.name](node) for node in park.nodes]
    for wall in walls:
        wall.let_pods_be_routed()
    # As docs/compatibility.md says.
    walls[0].run(f"ufw allow from {park.nodes[1].ip4} proto vrrp")
    walls[1].run("firewall-cmd --add-protocol=vrrp")
    park.pod, till = park.nodes[0].pod("pod"), park.site.outsider("till")
    hold_in_turn(park, till, dict.fromkeys(park.nodes, "eth0"))
