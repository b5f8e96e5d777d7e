"""The real glibc, musl and BIND clients, in a pod, with the resolv.conf that kubelet writes."""

import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import CLOUD_ADDRESS, Lab
from edgeproxy.lab.waiting import wait_equal
from tests.lab.dns.upstream import Upstream, ask
from tests.quick.dns.cluster import SVC, many_addresses

pytestmark = pytest.mark.xdist_group("dns-resolvers")

DNS = "169.254.96.16"
COMPILERS = {"glibc": "gcc", "musl": "musl-gcc"}
RESOLV_CONF = f"""search {SVC} svc.cluster.local cluster.local lan
nameserver {DNS}
options ndots:5
"""
OUTSIDE = {
    ("example.com", "A"): ["192.0.2.1"],
    ("example.com", "AAAA"): ["2001:db8::1"],
    ("www.example.com", "CNAME"): ["example.com."],
    ("v4.example.com", "A"): ["192.0.2.4"],
    ("printer.lan", "A"): ["192.0.2.9"],
}


def members(addresses):
    return [{"addresses": [each], "hostname": f"db-{n}"} for n, each in enumerate(addresses)]


@pytest.fixture(scope="module")
def world():
    with Lab() as lab, closing(Upstream(lab.cloud, CLOUD_ADDRESS, records=OUTSIDE)) as upstream:
        node = lab.site("shop").node("a1")
        pod, manifests = node.pod("client"), ManifestFolder(lab.folder / "manifests")
        manifests.apply(
            *(objects.node(node, "shop"), objects.namespace("default"), objects.namespace("team")),
            objects.service("web", "10.96.0.20", "fd96::20"),
            objects.service("api", "10.96.0.21", namespace="team"),
            objects.service("db", "None"),
            objects.endpoint_slice("db", members(many_addresses(2))),
            objects.service("many", "None"),
            objects.endpoint_slice("many", members(many_addresses(100))),
            objects.service("shop", type="ExternalName", externalName="www.example.com"),
            objects.service("alias", type="ExternalName", externalName=f"web.{SVC}"),
        )
        (lab.folder / "resolv.conf").write_text(f"nameserver {CLOUD_ADDRESS}\n")
        node.start_agent(*manifests.agent_flags)
        for libc, compiler in COMPILERS.items():
            source = Path(__file__).with_name("lookup.c")
            subprocess.run([compiler, "-o", lab.folder / libc, source], check=True)
        wait_equal(lambda: ask(pod, DNS, f"web.{SVC}", timeout=0.2), ["10.96.0.20"], 60)
        yield SimpleNamespace(lab=lab, pod=pod, upstream=upstream)


def in_pod(world, *command, resolv_conf=RESOLV_CONF):
    """In a mount namespace of its own, so that nothing else sees the pod's resolv.conf."""
    (file := world.lab.folder / "pod-resolv.conf").write_text(resolv_conf)
    script = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
    return world.pod.run("unshare", "--mount", "sh", "-c", script, file, *command)


@pytest.mark.parametrize("libc", COMPILERS)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("web", "10.96.0.20 fd96::20"),
        ("api.team", "10.96.0.21"),
        ("api.team.svc", "10.96.0.21"),
        ("api.team.svc.cluster.local", "10.96.0.21"),
        ("WEB.Default.svc.cluster.local.", "10.96.0.20 fd96::20"),
        ("db", "10.1.0.1 10.1.0.2"),
        ("db-1.db", "10.1.0.2"),
        ("alias", "10.96.0.20 fd96::20"),
        ("shop", "192.0.2.1 2001:db8::1"),
        ("example.com", "192.0.2.1 2001:db8::1"),
        ("www.example.com", "192.0.2.1 2001:db8::1"),
        ("v4.example.com", "192.0.2.4"),
        ("printer", "192.0.2.9"),
        ("api", "NONAME"),
        ("gone.example.com", "NONAME"),
    ],
)
def test_getaddrinfo(world, libc, name, expected):
    assert sorted(in_pod(world, world.lab.folder / libc, name).split()) == expected.split()
    assert not [heard for heard in world.upstream.names_heard() if heard.endswith("cluster.local")]


@pytest.mark.parametrize(("libc", "at_least"), [("glibc", 100), ("musl", 20)])
def test_an_answer_too_large_for_udp(world, libc, at_least):
    """musl before 1.2.4 has no TCP, and uses the records of the truncated reply."""
    found = set(in_pod(world, world.lab.folder / libc, "many").split())
    assert len(found) >= at_least
    assert found <= set(many_addresses(100))


def test_nslookup_does_not_move_on_to_the_second_server(world):
    two_servers = f"{RESOLV_CONF}nameserver {CLOUD_ADDRESS}\n"
    output = in_pod(world, "nslookup", "web", resolv_conf=two_servers)
    assert "10.96.0.20" in output
    assert "recursion not available" not in output


def test_dig_finds_nothing_to_warn_of(world):
    output = in_pod(world, "dig", "+search", "_tcp._tcp.web", "SRV")
    assert f"0 100 80 web.{SVC}." in output
    assert "warning" not in output.lower().replace("warning: .local is reserved", "")
