"""Services on a node whose address is on a bridge, a bond, a VLAN or a macvlan, or that has two links."""

import re

import pytest

from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import Lab
from tests.lab.admin.operating import report
from tests.lab.services.scenarios import SCENARIOS
from tests.lab.services.test_parity import test_scenario as check_scenario
from tests.lab.services.world import BACKENDS, World
from tests.lab.untidy.links import SHAPES, filter_only_the_pod_bridge, reshape

# The scenarios in which a packet's way depends on the node's links.
CHOSEN = (
    "masquerade",
    "hairpin",
    "host network endpoint",
    "no endpoints",
    "external policy",
    "source ranges shut out",
)


def follow_the_doctor(node):
    def findings():
        found = report(node, "doctor")["findings"]
        return [each for each in found if each["check"] == "bridge-netfilter" and each["result"] != "ok"]

    for finding in findings():
        node.run("sh", "-ec", re.search("`(.*)`", finding["remedy"])[1])
    assert not findings()


@pytest.mark.parametrize("proxy", [*BACKENDS[:2], "kube-proxy"])
@pytest.mark.parametrize("shape", SHAPES)
def test_services_work_as_on_a_plain_link(request, shape, proxy):
    source = request.getfixturevalue("api") if proxy == "kube-proxy" else None
    with Lab(source and source.netns) as lab:
        world = World(lab, source or ManifestFolder(lab.folder / "manifests"))
        reshape(world.node, shape)
        world.prepared = {
            each: world.service(SCENARIOS[each].endpoints, **SCENARIOS[each].spec) for each in CHOSEN
        }
        world.start(proxy)
        for family in (4, 6):
            world.prepared["masquerade"].reaches(world.pod, "remote1", family=family)
        if shape == "bridge":
            world.prepared["external policy"].reaches(world.outsider, "local1", "node")
            world.prepared["masquerade"].reaches(world.outsider, "silent", "node")
            (filter_only_the_pod_bridge if proxy == "kube-proxy" else follow_the_doctor)(world.node)
        for name in CHOSEN:
            check_scenario(world, name)
