"""What a Service does with a packet. Real kube-proxy confirms every row.

An expectation reads `CLIENTS > VIPS: WHO ANSWERS [, SOURCE]`. The source that the server sees is the
client's own (`kept`) or the node's (`masked`).
"""

from typing import NamedTuple

ITP, ETP = {"internalTrafficPolicy": "Local"}, {"externalTrafficPolicy": "Local"}
EXTERNAL = "node external balancer"
EVERY = f"cluster {EXTERNAL}"


class Scenario(NamedTuple):
    endpoints: str
    spec: dict
    expectations: list[str]


SCENARIOS = {
    "spreads over ready endpoints": Scenario(
        "local1 remote1 remote2:unready", {}, [f"pod node outsider > {EVERY}: local1 remote1"]
    ),
    "masquerade": Scenario(
        "remote1",
        {},
        [
            "pod > cluster: remote1, kept",
            "outsider > cluster: remote1, masked",
            f"pod outsider > {EXTERNAL}: remote1, masked",
        ],
    ),
    "hairpin": Scenario("pod", {}, [f"pod > {EVERY}: pod, masked"]),
    "hairpin under a local policy": Scenario("pod", ITP | ETP, [f"pod > {EVERY}: pod, masked"]),
    "host network endpoint": Scenario("node", {}, [f"pod node outsider > {EVERY}: node"]),
    "no endpoints": Scenario("", {}, [f"pod node outsider > {EVERY}: refused"]),
    "no endpoints, local policies": Scenario(
        "local1:gone", ITP | ETP, [f"pod node outsider > {EVERY}: refused"]
    ),
    "a named port differs by slice": Scenario(
        "remote1 | remote2>9090", {}, ["pod > cluster: remote1 remote2-9090"]
    ),
    "a duplicate across slices": Scenario(
        "remote1 | remote1 remote2", {}, ["pod > cluster: remote1 remote2"]
    ),
    "ready before terminating": Scenario("local1:draining remote1", {}, [f"pod > {EVERY}: remote1"]),
    "terminating as a last resort": Scenario(
        "local1:gone remote1:draining remote2:unready", {}, [f"pod outsider > {EVERY}: remote1"]
    ),
    # With the first row and the next two, all four pairs of policies: kubernetes/kubernetes#105470.
    "internal policy": Scenario(
        "local1 remote1",
        ITP,
        ["pod node > cluster: local1", f"pod node outsider > {EXTERNAL}: local1 remote1"],
    ),
    "external policy": Scenario(
        "local1 remote1",
        ETP,
        [
            "pod node outsider > cluster: local1 remote1",
            f"outsider > {EXTERNAL}: local1, kept",
            f"pod > {EXTERNAL}: local1 remote1, kept",
            f"node > {EXTERNAL}: local1 remote1",
        ],
    ),
    "both policies": Scenario(
        "local1 remote1",
        ITP | ETP,
        ["pod > cluster: local1", f"outsider > {EXTERNAL}: local1", f"pod node > {EXTERNAL}: local1 remote1"],
    ),
    # kubernetes/kubernetes#131765
    "local policies, remote endpoints": Scenario(
        "remote1",
        ITP | ETP,
        ["pod > cluster: silent", f"outsider > {EXTERNAL}: silent", f"pod node > {EXTERNAL}: remote1"],
    ),
    "local terminating before remote ready": Scenario(
        "local1:draining remote1", ITP | ETP, ["pod > cluster: local1", f"outsider > {EXTERNAL}: local1"]
    ),
    "zone hints": Scenario(
        "local1@zone=z2 remote1@zone=z1 remote2@zone=z1", {}, [f"pod outsider > {EVERY}: remote1 remote2"]
    ),
    "one endpoint lacks its hint": Scenario("local1 remote1@zone=z1", {}, ["pod > cluster: local1 remote1"]),
    "no hint for this zone": Scenario(
        "local1@zone=z2 remote1@zone=z3", {}, ["pod > cluster: local1 remote1"]
    ),
    "node hints": Scenario("local1@node=here remote1@node=there", {}, ["pod > cluster: local1"]),
    "hints do not bind a local policy": Scenario(
        "local1@zone=z2 remote1@zone=z1", ITP, ["pod > cluster: local1"]
    ),
    # kubernetes/kubernetes#122296
    "source ranges shut out": Scenario(
        "remote1",
        {"source_ranges": ["10.244.1.0/24", "10.244.1.128/25", "fd44:1::/64"]},
        [
            "outsider > balancer: silent",
            "outsider > cluster node external: remote1",
            "pod > balancer: remote1",
        ],
    ),
    "source ranges let in": Scenario(
        "remote1",
        {"source_ranges": ["192.168.1.0/24", "fd00:1::/64"]},
        ["outsider node > balancer: remote1", "pod > balancer: silent"],
    ),
    "a balancer that proxies": Scenario(
        "remote1", {"ip_mode": "Proxy"}, ["pod > balancer: silent", "pod > node: remote1"]
    ),
    "another proxy's": Scenario(
        "remote1",
        {"labels": {"service.kubernetes.io/service-proxy-name": "other"}},
        ["pod > external: silent"],
    ),
}
