import json

import pytest

from edgeproxy.admin.health import ProxyStatus, respond


@pytest.mark.parametrize(
    ("healthy", "eligible", "waiting_for", "livez_healthz_readyz"),
    [
        (True, True, (), [200, 200, 200]),
        (False, True, (), [503, 503, 200]),
        (True, False, (), [200, 503, 200]),
        (True, False, ("cluster state",), [200, 503, 503]),
    ],
)
def test_status_codes(healthy, eligible, waiting_for, livez_healthz_readyz):
    health = ProxyStatus(healthy, eligible, 1.0, waiting_for)
    assert [
        respond(path, health, 2.0).status for path in ("/livez", "/healthz", "/readyz")
    ] == livez_healthz_readyz


def test_bodies_have_kube_proxys_fields():
    health = ProxyStatus(True, False, 60.0, ())
    live = {"lastUpdated": "1970-01-01T00:01:00Z", "currentTime": "1970-01-01T00:02:00Z", "healthy": True}
    assert json.loads(respond("/livez", health, 120.0).body) == live
    assert json.loads(respond("/healthz", health, 120.0).body) == live | {
        "healthy": False,
        "nodeEligible": False,
    }
    assert respond("/configz", health, 120.0).status == 404
