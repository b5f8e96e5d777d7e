"""A member whose Node's address leads nowhere, while the pod network reaches it."""

from edgeproxy.lab import objects
from edgeproxy.lab.traffic import who_answers
from edgeproxy.lab.waiting import wait_equal
from tests.lab.site.group import Group, drop_input, peer_of, problems_of, reaches, unplugged


def test_a_member_stays_in_use_for_as_long_as_its_pods_answer(lab):
    """`stale` has a vacant address on the LAN, `private` one that the router rejects, and `moved` changes its
    own. The pods of `private` have only UDP, and those of `stale` drop echoes.
    """
    shop = Group(lab, "shop", "a stale private moved")
    a, stale, private, moved = shop.nodes
    lab.router.ip("route add 10.0.2.0/24 dev cloud")
    for node, address in ((stale, "192.168.1.77"), (private, "10.0.2.15")):
        manifest = objects.node(node, "shop")
        manifest["status"]["addresses"][0]["address"] = address
        shop.source.apply(manifest)
    client, pods = a.pod("client"), {node: node.pod(f"pod-{node.name}") for node in shop.nodes}
    crashed = stale.pod("crashed")
    for pod in (pods[stale], crashed):
        drop_input(pod, "icmp type echo-request drop; icmpv6 type echo-request")
    service = shop.service(pods[a], pods[stale], pods[moved], crashed)
    name = shop.service(pods[a], pods[stale], headless=True)
    udp = shop.service(ports=objects.ports(80)[1:])
    shop.source.apply(
        objects.endpoint_slice(udp.name, [pods[a], pods[private]], slice_ports=objects.ports(8080)[1:])
    )
    shop.source.apply(objects.endpoint_slice(udp.name, [], 6))
    shop.start(a)
    wait_equal(lambda: peer_of(a, moved).health, "alive")
    drop_input(moved, f"ip daddr {moved.ip4}")

    wait_equal(lambda: set(problems_of(a, "PeerAddressSilent")), {"Node stale", "Node private", "Node moved"})
    assert "out of use" not in shop.agents[a].output()
    assert {peer_of(a, node).health for node in shop.nodes[1:]} == {"alive"}
    assert who_answers(client, udp.ip4, 80, "udp", timeout=5) == {"pod-a", "pod-private"}
    assert name.resolve(client) == {pods[a].ip4, pods[stale].ip4}
    lab.servers.stop(crashed.server)
    for address in (service.ip4, service.ip6):
        reaches(client, address, pods[a], pods[stale], pods[moved])

    with unplugged(private), unplugged(stale):
        wait_equal(lambda: set(problems_of(a, "PeerUnreachable")), {"Node stale", "Node private"})
        reaches(client, udp.ip4, pods[a], protocol="udp")
    reaches(client, udp.ip4, pods[a], pods[private], protocol="udp")
    reaches(client, service.ip4, pods[a], pods[stale], pods[moved])
