"""How far a live object has got towards what is desired of it."""

from typing import NamedTuple

from edgeproxy.hub.plan import changes
from edgeproxy.hub.plan.objects import DAEMON_SET, JOB, VOLUME_CLAIM, Object, condition, dig, is_deleted
from edgeproxy.hub.plan.rendering import Desired


class Progress(NamedTuple):
    available: bool
    wanted: int = 0  # Replicas. The counts are 0 for a shared object.
    ready: int = 0  # Of any revision.
    ready_and_current: int = 0


def progress_of(desired: Desired, live: Object | None) -> Progress:
    if live is None or is_deleted(live):
        return Progress(False, desired.body["spec"].get("replicas", 1) if desired.target else 0)
    status = live.get("status") or {}
    current = changes.is_current(live, desired.body)
    observed = current and status.get("observedGeneration", 0) >= live["metadata"].get("generation", 0)
    if desired.target:
        wanted = desired.body["spec"].get("replicas", dig(live, "spec", "replicas") or 0)
        ready, old = (
            status.get("readyReplicas", 0),
            status.get("replicas", 0) - status.get("updatedReplicas", 0),
        )
        # The status does not say which pods are the ready ones, so assume that the old ones are.
        renewed = max(0, ready - old) if observed else 0
        return Progress(observed and not old and renewed >= wanted, wanted, ready, renewed)
    if desired.kind == DAEMON_SET:
        done = min(status.get("numberReady", 0), status.get("updatedNumberScheduled", 0))
        return Progress(observed and done >= status.get("desiredNumberScheduled", 0))
    if desired.kind == JOB:
        return Progress(current and condition(live, "Complete").get("status") == "True")
    return Progress(current and (desired.kind != VOLUME_CLAIM or status.get("phase") == "Bound"))
