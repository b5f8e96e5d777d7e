"""Runs the TLS client for one rendezvous, for as long as its path asks for one."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from edgeproxy.runtime.config import HostPort, Rendezvous
from edgeproxy.runtime.tasks import Wakeup

if TYPE_CHECKING:
    from edgeproxy.site.wireguard.tls.client import TlsClient


class Fallback:
    """`on_lost` is called when a working connection has ended."""

    def __init__(self, rendezvous: Rendezvous, wireguard_port: int, on_lost: Callable[[], None]) -> None:
        self._rendezvous, self._port, self._on_lost = rendezvous, wireguard_port, on_lost
        self._client: TlsClient | None = None
        self._task: asyncio.Task[None] | None = None
        self._last_fault, self._crashed = "", Wakeup()

    @property
    def fault(self) -> str:
        """Why the last connection could not be made."""
        client = self._client
        return "" if client and client.connected else (client and client.fault) or self._last_fault

    @property
    def endpoint(self) -> HostPort | None:
        return self._client.endpoint if self._client else None

    async def run(self) -> None:
        try:
            await self._crashed.wait()
            assert self._task
            self._task.result()
        finally:
            await self.stop()

    async def start(self, address: str, public_key: str) -> None:
        """With a new connection: the old one has not been answering."""
        from edgeproxy.site.wireguard.tls.client import TlsClient

        await self.stop()
        self._client = TlsClient(self._rendezvous, self._port, lambda: (address, public_key))
        self._client.on_lost.append(self._on_lost)
        self._task = asyncio.create_task(self._client.run(), name=f"wireguard-tls-{self._rendezvous.node}")
        self._task.add_done_callback(lambda task: None if task.cancelled() else self._crashed())
        await asyncio.sleep(0)  # A task that is cancelled before it has begun would not close its socket.

    async def stop(self) -> None:
        """Whatever was still on its way over TLS is dropped, and so cannot turn the path back."""
        self._last_fault, self._client = self.fault, None
        if (task := self._task) and task.cancel():
            await asyncio.wait([task])
