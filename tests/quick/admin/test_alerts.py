"""promtool plays series against the alert rules. A sample is a minute."""

import json
import subprocess
from pathlib import Path

import yaml

RULES = [Path(__file__).parents[3] / "daemonset/chart" / name for name in ("alerts.yaml", "alerts-hub.yaml")]
WEB = 'edgeproxy_service_degraded{{name="default/web",state="{}"}}'
UDP, TCP = 'edgeproxy_dns_queries_total{protocol="udp"}', 'edgeproxy_dns_queries_total{protocol="tcp"}'
RENDEZVOUS = 'edgeproxy_wireguard_rendezvous{{name="cloud",path="{}",reason="{}"}}'
PEERS = 'edgeproxy_wireguard_peers{{path="{}"}}'

# Alert: (series and their values, minutes at which it is quiet, minutes at which it fires)
CASES = {
    "Down": ({'up{job="edgeproxy"}': "1x5 0x30 1x5", 'up{job="other"}': "0x45"}, [15, 40], [25]),
    "NotReady": ({"edgeproxy_ready": "0 0 1x5 0x10"}, [1, 7], [15]),
    "RulesStuck": ({"edgeproxy_sync_pending_seconds": "0 90 0 0+60x10"}, [1, 4], [9]),
    "StateStale": ({"edgeproxy_state_age_seconds": "0+60x20 0x5"}, [10, 23], [18]),
    "RulesKeepDrifting": ({"edgeproxy_drift_repairs_total": "0 1x60 1+1x20"}, [50], [80]),
    "Problem": ({'edgeproxy_problems{reason="ApiDenied"}': "1x20 stale"}, [10, 23], [18]),
    "ServiceOutOfScope": ({WEB.format("out-of-scope"): "1x1500"}, [3, 1450], [10, 1400]),
    "ServiceFallingBack": ({WEB.format("fallback"): "1x1500"}, [10, 1450], [20]),
    "DnsFailing": (
        {UDP: "0+90x60", TCP: "0+10x60", "edgeproxy_dns_failures_total": "0+5x29 150+30x30"},
        [25],
        [55],
    ),
    "PeerDead": (
        {'edgeproxy_peers{health="dead"}': "0x9 1x10", 'edgeproxy_peers{health="alive"}': "2x20"},
        [9],
        [18],
    ),
    "RendezvousUnreachable": (
        {
            RENDEZVOUS.format("tls", "udp-blocked"): "1x9 stale",
            RENDEZVOUS.format("none", "silent"): "_x10 1 1 1 stale",
            RENDEZVOUS.format("none", "unresolved"): "_x13 1x9",
        },
        [9, 13],
        [16],
    ),
    "WireGuardPeerUnreachable": (
        {PEERS.format("none"): "0x19 1x20", PEERS.format("relayed"): "2x40"},
        [19, 30],
        [38],
    ),
    # An election, a leader, ten minutes with none, a leader, and then no replica at all.
    "HubDown": ({"edgeproxy_hub_leading": "0 0 1x7 0x9 1x9 stale"}, [1, 8, 13, 25], [18, 45]),
    "HubBehind": ({'edgeproxy_hub_pending_seconds{controller="NodeGroup"}': "0 90 0 0+60x10"}, [1, 7], [12]),
    "HubProblem": ({'edgeproxy_hub_problems{reason="CannotWatch"}': "1x20 stale"}, [5, 23], [18]),
}


def alert_names():
    return [
        rule["alert"] for file in RULES for rule in yaml.safe_load(file.read_text())["groups"][0]["rules"]
    ]


def with_instance(series):
    name, _, labels = series.partition("{")
    return f'{name}{{instance="a1",{labels or "}"}'


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    assert alert_names() == [f"Edgeproxy{name}" for name in CASES]
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": with_instance(key), "values": values} for key, values in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="Edgeproxy{name}",alertstate="firing"}})',
                    "eval_time": f"{minute}m",
                    "exp_samples": [{"labels": "{}", "value": 1}] if minute in firing else [],
                }
                for minute in (*quiet, *firing)
            ],
        }
        for name, (series, quiet, firing) in CASES.items()
    ]
    (tmp_path / "cases.json").write_text(json.dumps({"rule_files": list(map(str, RULES)), "tests": tests}))
    done = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "cases.json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
