"""What whole agents do with packets when a key changes or a Node is deleted."""

import base64

import pytest

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_for
from edgeproxy.site.wireguard.key_files import private_key_path
from tests.lab.admin.operating import command, get
from tests.lab.wireguard.keys import identity_of


@pytest.mark.long
def test_only_a_believed_key_carries_packets_and_no_private_one_is_shown(world, api):
    shop, plant = world.behind_nat("shop"), world.behind_nat("plant")
    pods = [node.pod(f"pod-{node.name}") for node in (world.cloud, plant)]
    services = {pod.name: world.service(pod) for pod in pods}
    client, key_file = shop.pod("client"), private_key_path(shop.state_dir, "shop")

    def reached():
        return {
            name for name, each in services.items() if ask(client, each.ip4, 80, timeout=1).server == name
        }

    world.start(flags=["--log-level", "debug"])
    wait_for(lambda: reached() == services.keys(), "both Services", 60)
    shown = [command(shop, *each).stdout for each in (["status"], ["status", "-o", "json"], ["doctor"])]
    shown += [get(shop, "/metrics", 10249)[1], world.agents[shop].output()]
    private = key_file.read_text().strip()
    assert all(shown) and not [
        each for each in shown if private in each or base64.b64decode(private).hex() in each
    ]

    world.agents[shop].stop()
    key_file.unlink()
    world.start(shop)
    for node in (world.cloud, plant, shop):
        wait_for(
            lambda node=node: "Node shop has changed" in command(node, "status").stdout, "the report", 30
        )
    assert reached() == set()
    api.kubectl("annotate", "node", "shop", f"{names.WIREGUARD_ACCEPTED}={identity_of(shop).public_key}")
    wait_for(lambda: reached() == services.keys(), "the accepted key to work", 60)

    api.delete(objects.node(shop))
    wait_for(lambda: not reached(), "the deleted Node to lose its access", 15)
    assert [reached() for _ in range(5)] == [set()] * 5 and world.agents[shop].running
