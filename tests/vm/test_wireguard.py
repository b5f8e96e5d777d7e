"""The kernel's WireGuard, nested on one device."""

import pytest

from edgeproxy.lab.waiting import wait_equal
from edgeproxy.site.wireguard import device
from tests.lab.site.group import links_of
from tests.lab.wireguard.sites import Sites, captured, is_forwarded, path_of, wireguard_go_of, wireguard_of


@pytest.mark.timeout(1200)
def test_the_kernel_carries_relayed_and_punched_paths_and_needs_no_agent(lab):
    sites = Sites(lab)
    cloud, a, b = sites.cloud, sites.behind_nat("a"), sites.behind_nat("b")
    sites.serve(b)
    sites.start()
    sites.wait_until_introduced()
    assert {(wireguard_of(node).device, wireguard_go_of(node)) for node in sites.agents} == {("kernel", None)}

    with sites.flow(a, b) as flow:
        with captured(cloud) as between:
            sites.answers(flow, b)
        assert any(map(is_forwarded, between)) and not any(b"pod-b" in packet for packet in between)
        sites.wait_for_path(a, b, flow, "direct", "punched")
        assert path_of(a, b).endpoint.startswith(b.site.public_address())
        sites.answers(flow, b, size=50_000)

        apart = f"ip saddr {a.site.public_address()} ip daddr {b.site.public_address()} drop;"
        lab.router.nft(
            f"table ip apart {{ chain forward {{ type filter hook forward priority 0; {apart} }}; }}"
        )
        sites.answers(flow, b, 30)
        wait_equal(lambda: path_of(a, b).path, "relayed")

        for agent in sites.agents.values():
            agent.kill()
        sites.answers(flow, b, size=50_000)

    with a.entered():
        assert device.remove(a.state_dir)
    assert "edgeproxy-wg" not in links_of(a) and "248." not in a.run("ip", "route", "show", "proto", "94")
