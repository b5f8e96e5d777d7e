"""Services beside other programs' marks and routing rules, and the operator's choice of bits."""

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import Lab
from tests.lab.services.scenarios import SCENARIOS
from tests.lab.services.test_parity import test_scenario as check_scenario
from tests.lab.services.world import BACKENDS, World
from tests.lab.site.group import reaches
from tests.lab.untidy import policy_routing as other
from tests.lab.untidy.hop_scenario import Ring

# The scenarios in which a packet is marked.
CHOSEN = ("masquerade", "hairpin", "no endpoints", "external policy", "source ranges shut out")
# Programs that get along with one another.
COMPANIES = [
    (other.wg_quick, other.cilium, other.saved_marks),
    (other.netbird, other.calico, other.istio, other.mwan3),
    (other.tailscale, other.overwritten_marks),
]


@pytest.mark.parametrize("proxy", [*BACKENDS[:2], "kube-proxy"])
def test_services_work_as_on_a_tidy_node(request, proxy):
    source = request.getfixturevalue("api") if proxy == "kube-proxy" else None
    with Lab(source and source.netns) as lab:
        world = World(lab, source or ManifestFolder(lab.folder / "manifests"))
        world.prepared = {
            each: world.service(SCENARIOS[each].endpoints, **SCENARIOS[each].spec) for each in CHOSEN
        }
        world.start(proxy)
        for family in (4, 6):
            world.prepared["masquerade"].reaches(world.pod, "remote1", family=family)
        for programs in COMPANIES:
            with other.running([world.node], *programs):
                for name in CHOSEN:
                    check_scenario(world, name)


def test_with_another_mask_the_default_bits_are_left_to_others(lab):
    """They are all set on every packet and flow, and whatever arrives without them is dropped."""
    ring, theirs = Ring(lab, "--mark-mask", "0xf00f0000"), 0x5FFF
    refusing = ring.service(type="NodePort", ports=objects.ports(80, nodePort=30090))
    setting = f"meta mark set meta mark | {theirs}; ct state new ct mark set ct mark | {theirs}"
    checks = f"ct status dnat meta mark != {theirs} drop; ct status dnat ct mark & {theirs} != {theirs} drop"
    chains = (("prerouting", -160, setting), ("output", -160, setting), ("postrouting", 1000, checks))
    with other.running(ring.nodes, lambda node: other.nftables(node, *chains)):
        ring.start()
        ring.wait_until_hops_work()
        for node, pod in zip(ring.nodes, ring.pods, strict=True):
            reaches(pod, refusing.ip4, "refused")
            ring.service(
                pod, type="NodePort", ports=objects.ports(80, nodePort=30091 + ring.nodes.index(node))
            )
            reaches(ring.till, node.ip4, pod, port=30091 + ring.nodes.index(node))
            assert "/0x700f0000 lookup" in node.run("ip", "rule")
