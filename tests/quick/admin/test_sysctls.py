"""On plain files, since the table's size is the whole machine's. tests/cluster sets the rest for real."""

import pytest

from edgeproxy.host import sysctls

SMALL_NODE = {
    "ipv4/ip_forward": 0,
    "ipv6/conf/all/forwarding": 0,
    "netfilter/nf_conntrack_max": 7680,
    "netfilter/nf_conntrack_buckets": 2048,
    "netfilter/nf_conntrack_tcp_timeout_established": 432000,
    "netfilter/nf_conntrack_tcp_timeout_close_wait": 60,
    "netfilter/nf_conntrack_tcp_be_liberal": 0,
}
TUNED = dict(zip(SMALL_NODE, (1, 0, 131072, 32768, 86400, 3600, 1), strict=True))


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    def tune(before):
        for name, value in before.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        sysctls.tune(tmp_path)
        return {name: int((tmp_path / name).read_text()) for name in before}

    monkeypatch.setattr("os.cpu_count", lambda: 2)
    return tune


def test_a_small_node_is_set_up(tuned, caplog):
    assert tuned(SMALL_NODE) == TUNED and not caplog.text


def test_a_larger_table_is_not_shrunk(tuned):
    large = {"netfilter/nf_conntrack_max": 1 << 21, "netfilter/nf_conntrack_buckets": 1 << 19}
    assert tuned(SMALL_NODE | large) == TUNED | large


def test_what_cannot_be_set_is_named_and_the_rest_is_set(tuned, caplog):
    assert tuned({"ipv4/ip_forward": 0}) == {"ipv4/ip_forward": 1}
    assert "net.netfilter.nf_conntrack_max=131072" in caplog.text and "ip_forward" not in caplog.text
