"""/healthz and /livez as kube-proxy has them, and /readyz. Losing the API server fails none of them."""

from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from edgeproxy.runtime.http import Response

NOT_FOUND = Response(404, b"not found\n", "text/plain")


class ProxyStatus(Struct, frozen=True):
    healthy: bool  # No change has waited long for the kernel.
    node_eligible: bool  # Load balancers should send to this Node.
    last_updated: float  # Unix time.
    waiting_for: tuple[str, ...]  # What keeps it from being ready.


def respond(path: str, status: ProxyStatus, now: float) -> Response:
    body: dict[str, object] = {
        "lastUpdated": datetime.fromtimestamp(status.last_updated or now, UTC),
        "currentTime": datetime.fromtimestamp(now, UTC),
        "healthy": status.healthy,
    }
    match path:
        case "/livez":
            passes = status.healthy
        case "/healthz":
            passes = status.healthy and status.node_eligible
            body |= {"healthy": passes, "nodeEligible": status.node_eligible}
        case "/readyz":
            passes = not status.waiting_for
            body = {"ready": passes, "waitingFor": status.waiting_for}
        case _:
            return NOT_FOUND
    return Response(200 if passes else 503, msgspec.json.encode(body))
