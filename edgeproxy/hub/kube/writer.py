"""Writes that are conditional, that keep the mirrors current, and that are not repeated in vain."""

import logging
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from edgeproxy.hub.kube.client import ApiError, Client
from edgeproxy.hub.kube.mirror import Mirror
from edgeproxy.hub.plan.objects import EVENT, Kind, Object, dig, digest, key_of

# The API server's verdicts on the object itself, and the seconds for which we take each as final. A quota
# or a permission may come soon. An invalid object rarely heals, but a node port can fall free.
REFUSALS = {400: 300, 403: 30, 413: 300, 422: 300}
MAX_REMEMBERED = 20_000

log = logging.getLogger("edgeproxy.hub")


class _Outcome(NamedTuple):
    request: str  # The body's digest.
    version: str  # The object's, afterwards.
    refusal: tuple[int, str] | None = None
    until: float = float("inf")


class Writer:
    def __init__(self, client: Client, log_level: int = logging.INFO) -> None:
        self.client, self._log_level = client, log_level
        self._outcomes: dict[str, _Outcome] = {}  # By path.

    async def create(self, mirror: Mirror, body: Object) -> None:
        namespace, name = key_of(body)
        await self._send(mirror, "POST", mirror.kind.path(namespace, name), body, "")

    async def patch(self, mirror: Mirror, live: Object, patch: Object, subresource: str = "") -> None:
        """Fails with 409 if the object has changed since `live`: the plan may no longer hold."""
        path = mirror.kind.path(*key_of(live)) + subresource
        await self._send(mirror, "PATCH", path, patch, live["metadata"]["resourceVersion"])

    async def delete(self, kind: Kind, live: Object) -> None:
        path = kind.path(*key_of(live))
        unchanged = {key: live["metadata"][key] for key in ("uid", "resourceVersion")}
        try:
            options = {"preconditions": unchanged, "propagationPolicy": "Background"}
            await self.client.request("DELETE", path, options)
            log.log(self._log_level, "deleted %s", path)
        except ApiError as error:
            if error.status != 404:
                raise

    async def set_status(self, mirror: Mirror, live: Object, status: Object) -> None:
        """Empty values are left out. Each problem that the status did not have becomes an Event."""
        patch = {key: value or None for key, value in status.items()}
        if any(dig(live, "status", key) != value for key, value in patch.items()):
            for problem in status["problems"]:
                if problem not in (dig(live, "status", "problems") or ()):
                    await self.warn(mirror.kind, live, problem["reason"], problem["message"])
            await self.patch(mirror, live, {"status": patch}, "/status")

    async def warn(self, kind: Kind, about: Object, reason: str, message: str) -> None:
        """Best effort. The name follows from the content, so a restarted hub makes no second copy."""
        (namespace, name), uid = key_of(about), about["metadata"]["uid"]
        event_name = f"{name[:200].rstrip('-.')}.{digest([uid, reason, message])}"
        path = EVENT.path(namespace or "default", event_name)
        if (last := self._outcomes.get(path)) and time.monotonic() < last.until:
            return
        self._remember(path, _Outcome("", "", until=time.monotonic() + 3600))  # An Event's usual lifetime.
        log.warning(
            "%s %s: %s", kind.name, f"{namespace}/{name}".lstrip("/"), message, extra={"reason": reason}
        )
        subject = {"apiVersion": kind.api_version, "kind": kind.name, "namespace": namespace, "name": name}
        now = timestamp()
        event = {
            "metadata": {"name": event_name},
            "involvedObject": subject | {"uid": uid},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": "edgeproxy-hub"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with suppress(ApiError):
            await self.client.request("POST", path.rpartition("/")[0], event)

    async def _send(self, mirror: Mirror, method: str, path: str, body: Object, version: str) -> None:
        """Skips a request that was already made on this version of the object, as it would end the same.

        Otherwise a write that has no effect, because a webhook undoes it or a CRD prunes it, would loop.
        """
        request, last = digest(body), self._outcomes.get(path)
        if last and (last.request, last.version) == (request, version) and time.monotonic() < last.until:
            if last.refusal:
                raise ApiError(*last.refusal)
            return
        if version:
            body = body | {"metadata": body.get("metadata", {}) | {"resourceVersion": version}}
        url = path.rpartition("/")[0] if method == "POST" else path
        is_status = "status" in body  # KubeEdge's own CRDs lack some of our status fields, and drop them.
        try:
            written = await self.client.request(
                method, url, body, fieldValidation="Ignore" if is_status else "Strict"
            )
        except ApiError as error:
            if error.status in REFUSALS:
                until = time.monotonic() + REFUSALS[error.status]
                self._remember(path, _Outcome(request, version, (error.status, str(error)), until))
            raise
        action = "created" if method == "POST" else "updated"
        log.log(logging.DEBUG if is_status else self._log_level, "%s %s", action, path)
        self._remember(path, _Outcome(request, written["metadata"]["resourceVersion"]))
        mirror.note_written(written)

    def _remember(self, path: str, outcome: _Outcome) -> None:
        self._outcomes.pop(path, None)
        self._outcomes[path] = outcome
        if len(self._outcomes) > MAX_REMEMBERED:
            del self._outcomes[next(iter(self._outcomes))]


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
