"""What `status`, `explain`, the metrics and `doctor` make of WireGuard's state."""

import re
import subprocess

import pytest
from msgspec import structs

from edgeproxy.admin import exposition, wireguard
from edgeproxy.admin.doctor.checks import diagnose
from edgeproxy.admin.reporter import Reporter
from edgeproxy.cli import wireguard_output
from edgeproxy.runtime.config import Config, Rendezvous, WireGuardConfig
from edgeproxy.runtime.problems import Problem
from edgeproxy.scope.findings import Hops, Origin
from edgeproxy.site.status import FarPeerStatus, RendezvousStatus, TlsServerStatus, WireGuardStatus
from edgeproxy.site.wireguard import faults as key_faults
from tests.quick.admin.reference import PAGE
from tests.quick.admin.scenery import WEB, cluster, on
from tests.quick.admin.test_doctor import AGENT, HOST

PLACES = (Rendezvous("cloud", "192.0.2.1", 4795), Rendezvous("spare", "vpn.example", 443))
CLOUD = RendezvousStatus("cloud", "192.0.2.1:4795", "udp", "it answers")
SPARE = RendezvousStatus("spare", "192.0.2.2:443", "udp", "it answers")
RELAYED = FarPeerStatus("b1", "relayed", "no hole could be punched", rendezvous="cloud", in_use=True)
WELL = WireGuardStatus("kernel", "", "", "KEY", "248.0.0.1", 4795, (CLOUD, SPARE), (RELAYED,))
CHANGED = key_faults.changed("b1", "NEW")


def cloud(**fields):
    return {"rendezvous": (structs.replace(CLOUD, **fields), SPARE)}


def both(**fields):
    return {"rendezvous": tuple(structs.replace(each, **fields) for each in (CLOUD, SPARE))}


def peer(**fields):
    return {"peers": (structs.replace(RELAYED, **fields),)}


def faults(status, host=None, problems=()):
    config = Config("a1", wireguard=WireGuardConfig("all", PLACES))
    agent = structs.replace(AGENT, config=config, wireguard=status, problems=problems)
    found = diagnose(structs.replace(HOST, **(host or {})), agent)
    return [f"{each.result} {each.check} {each.message} {each.remedy}" for each in found if each.message]


SHUT = {"closed_rendezvous": {"cloud": "does not answer"}}


@pytest.mark.parametrize(
    ("status", "host", "expected"),
    [
        ({}, {}, []),
        (both(path="none", fault="starting"), {}, []),
        (cloud(path="tls", udp_blocked=True), {}, ["warning wireguard-ports UDP port 4795 .* Allow UDP to"]),
        ({}, SHUT, ["warning wireguard-ports TCP port 4795 .* Allow TCP to port 4795 of 192.0.2.1"]),
        (cloud(path="none", fault="silent"), SHUT, ["warning wireguard-ports .* allow UDP and TCP to"]),
        (
            both(path="none", fault="silent") | peer(path="none"),
            SHUT,
            ["error wireguard-ports .* allow UDP and TCP", "error wireguard-ports .* doctor` on spare"],
        ),
        (cloud(path="none", fault="unresolved"), SHUT, ["warning wireguard-ports .* has no address"]),
        (peer(path="none", why="it is silent"), {}, [r"warning wireguard-paths .* b1 \(it is silent\)"]),
        (peer(mtu=1248), {}, [r"warning wireguard-mtu .* b1 \(1248 bytes\)\. .*tracepath"]),
        ({"peers": (structs.replace(RELAYED, path="none"),) * 900}, {}, ["warning .* and 895 more"]),
    ],
)
def test_doctor_names_each_fault_once_with_its_remedy(status, host, expected):
    found = faults(structs.replace(WELL, **status), host)
    assert len(found) == len(expected) and all(map(re.match, expected, found)), found


def test_doctor_gives_the_agents_own_words_for_a_key_or_the_device():
    status = structs.replace(WELL, **peer(path="none", key_fault=CHANGED.reason))
    (found,) = faults(status, problems=(Problem(CHANGED.reason, "Node b1", str(CHANGED)),))
    assert re.match(
        r"warning wireguard-keys The key of Node b1 has changed.*\. If .*accepted-key=NEW`", found
    )
    (found,) = faults(WELL, problems=(Problem(CHANGED.reason, "Node a1", str(CHANGED)),))
    assert found.startswith("error wireguard-keys")
    fault = "/dev/net/tun is missing: load the module tun"
    status = structs.replace(WELL, device="", device_fault=fault, device_reason="WireGuardTunMissing")
    assert faults(status, problems=(Problem("WireGuardTunMissing", "it", fault),)) == [
        "error wireguard-device /dev/net/tun is missing. Load the module tun."
    ]


def test_with_no_agent_doctor_checks_the_device_and_the_tcp_port():
    found = faults(None, SHUT | {"wireguard_lacks": ("/dev/net/tun",)})
    warned = [each.split()[1] for each in found if each.startswith("warning")]
    assert warned == ["wireguard-device", "wireguard-ports"]


@pytest.mark.parametrize(
    ("path", "encrypted", "shown", "rendezvous"),
    [
        ("relayed", {"b1"}, "wireguard:relayed", (CLOUD,)),
        ("none", set(), "wireguard:none", (CLOUD, SPARE)),
        ("relayed", set(), None, ()),
    ],
)
def test_explain_shows_the_paths_of_this_service(path, encrypted, shown, rendezvous):
    other = FarPeerStatus("elsewhere", "relayed", "", rendezvous="spare")
    status = structs.replace(WELL, peers=(structs.replace(RELAYED, path=path), other))
    report = Reporter(cluster(on("a1"), on("b1"))).explain(WEB)
    report = wireguard.with_paths(report, status, {*encrypted, "elsewhere"})
    assert {each.node: each.path for each in report.endpoints} == {"a1": None, "b1": shown}
    assert (report.far_peers, report.rendezvous) == (status.peers[:1] if shown else (), rendezvous)


def test_an_endpoint_with_no_encrypted_hop_is_not_kept_though_another_has_its_address():
    context = cluster(on("b1", "172.17.0.2"), on("cloud", "172.17.0.2"))
    hops = Hops({"cloud": 1}, encrypted={"cloud": ("254.0.0.1", "fd65::1")}, in_clear=frozenset({"a1", "a2"}))
    context.findings.set_hops(hops, Origin.CONFIG)
    context.view.refresh()
    kept, dropped = Reporter(context).explain(WEB).endpoints
    assert (kept.node, kept.kept, dropped.node, dropped.kept) == ("cloud", True, "b1", False)
    assert "no key that is believed" in dropped.reason


def test_a_peers_words_cannot_steer_the_terminal(capsys):
    wireguard_output.print_paths((CLOUD,), (structs.replace(RELAYED, why="\x1b[2J"),))
    assert re.search(r"b1 +relayed +cloud +yes +- +\\x1b\[2J\n", capsys.readouterr().out)


def test_the_metrics_are_bounded_valid_and_as_the_reference_and_the_alerts_say():
    fleet = [FarPeerStatus(f"n{number}", "direct", "") for number in range(1000)]
    status = structs.replace(
        WELL,
        peers=(*fleet, FarPeerStatus("z", "none", "")),
        tls_server=TlsServerStatus(True),
        **cloud(path="tls", udp_blocked=True),
    )
    text = exposition.render(wireguard.metrics(status)).decode()
    assert subprocess.run(["promtool", "check", "metrics"], input=text, text=True).returncode == 0
    assert text.count("\nedgeproxy_wireguard_peer{") == 100 and 'name="z",path="none"' in text
    assert 'peers{path="direct"} 1000' in text and 'name="cloud",path="tls",reason="udp-blocked"' in text
    served = dict(re.findall(r"^# TYPE edgeproxy_(\w+) (\w+)", text, re.M))
    assert dict(re.findall(r"^\| `(wireguard_\w+)[^|]*` \| (\w+) ", PAGE.read_text(), re.M)) == served
    alerts = (PAGE.parent.parent / "daemonset/chart/alerts.yaml").read_text()
    assert set(re.findall(r"edgeproxy_(wireguard_\w+)", alerts)) <= set(served)
