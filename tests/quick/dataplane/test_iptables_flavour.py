import pytest

from edgeproxy.dataplane.iptables.flavour import judge

HINT, CANARY = ":KUBE-IPTABLES-HINT - [0:0]\n", ":KUBE-KUBELET-CANARY - [0:0]\n"
RULE, OURS = "-A INPUT -p tcp -j DROP\n", ":EDGEPROXY-SERVICES - [0:0]\n-A OUTPUT -j EDGEPROXY-SERVICES\n"


@pytest.mark.parametrize(
    ("nft", "legacy", "expected"),
    [
        (HINT, RULE * 9, "nft"),
        (RULE * 9, HINT, "legacy"),
        (RULE, CANARY, "legacy"),
        (HINT, HINT + RULE, "nft"),
        (RULE, RULE * 2, "legacy"),
        (RULE * 2, RULE, "nft"),
        (":INPUT ACCEPT [0:0]\n", ":INPUT DROP [0:0]\n", "legacy"),
        (OURS * 9, RULE, "legacy"),
        ("", OURS + ":INPUT ACCEPT [0:0]\n", None),
    ],
)
def test_the_hosts_flavour(nft, legacy, expected):
    assert (judge({"nft": nft, "legacy": legacy}) or [None])[0] == expected
