"""Leader election by Lease. Only this process's own clock is trusted, so clocks need not agree."""

import asyncio
import logging
import secrets
import socket
import time
from contextlib import suppress
from datetime import UTC, datetime

from edgeproxy.hub.kube.client import ApiError, Client
from edgeproxy.hub.plan.objects import LEASE, Object, dig
from edgeproxy.runtime.problems import Problems

NAME = "edgeproxy-hub"

log = logging.getLogger("edgeproxy.hub")


class LeaseLostError(Exception):
    pass


class Lease:
    def __init__(self, client: Client, problems: Problems, namespace: str, seconds: int) -> None:
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._client, self._problems = client, problems
        self._namespace, self._path = namespace, LEASE.path(namespace, NAME)
        self._seconds = seconds
        # client-go's proportions, 15 : 10 : 2. The leader stops well before anyone else may start.
        self._renew_within, self._period = seconds * 2 / 3, seconds * 2 / 15
        self._renewed_at = 0.0
        self._seen: Object = {}
        self._seen_at = 0.0

    @property
    def seen(self) -> bool:
        """Whether it has ever been read or made."""
        return bool(self._seen)

    async def acquire(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._renew_within):
                    if await self._try():
                        log.info("leading, as %s", self.identity)
                        return
            await asyncio.sleep(self._period)

    async def keep(self) -> None:
        """Endless, but for LeaseLostError."""
        while True:
            try:
                async with asyncio.timeout(self._renewed_at + self._renew_within - time.monotonic()):
                    await asyncio.sleep(self._period)
                    await self._try()
            except TimeoutError:
                raise LeaseLostError("the Lease could not be renewed in time") from None
            if (holder := self._seen.get("holderIdentity")) != self.identity:
                raise LeaseLostError(f"the Lease went to {holder or 'nobody'}")

    async def release(self) -> None:
        """Lets the next replica start at once. If this fails, it starts when the Lease runs out."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(self._renew_within / 2):
                lease = await self._client.find(self._path)
                if lease and dig(lease, "spec", "holderIdentity") == self.identity:
                    lease["spec"]["holderIdentity"] = ""
                    await self._client.request("PUT", self._path, lease)

    async def _try(self) -> bool:
        try:
            taken = await self._take()
        except ApiError as error:
            if error.status != 409:  # Another replica was quicker.
                self._problems.report("CannotElect", f"Lease {self._namespace}/{NAME}", str(error))
            return False
        self._problems.clear("CannotElect", f"Lease {self._namespace}/{NAME}")
        return taken

    async def _take(self) -> bool:
        started = time.monotonic()
        lease = await self._client.find(self._path)
        spec = dig(lease, "spec") or {}
        holder = spec.get("holderIdentity")
        if spec != self._seen:
            if holder and holder not in (self.identity, self._seen.get("holderIdentity")):
                log.info("standing by: %s leads", holder)
            self._seen, self._seen_at = spec, time.monotonic()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        ours = {"holderIdentity": self.identity, "leaseDurationSeconds": self._seconds, "renewTime": now}
        if holder != self.identity:
            if holder and time.monotonic() < self._seen_at + spec.get("leaseDurationSeconds", self._seconds):
                return False
            ours |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        if lease:
            lease = await self._client.request("PUT", self._path, lease | {"spec": spec | ours})
        else:
            body = {"metadata": {"name": NAME}, "spec": ours}
            lease = await self._client.request("POST", LEASE.path(self._namespace), body)
        self._seen, self._renewed_at = lease["spec"], started
        return True
