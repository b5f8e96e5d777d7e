"""What a standby has in place of a source. It opens no connection, and reads no credentials."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from edgeproxy.runtime.context import State

if TYPE_CHECKING:
    from edgeproxy.sources.lookup import NodeLookup


class NoSource:
    description = "none: this is the standby"
    ca_file: Path | None = None
    lookup: "NodeLookup | None" = None

    def __init__(self, context: State) -> None:
        self.platform = context.config.source.platform

    async def run(self) -> None:
        await asyncio.Future()

    async def read_once(self) -> None:
        pass

    async def create(self, path: str, body: object) -> bool:
        return False

    async def patch(self, path: str, body: object) -> str:
        return "a standby has no credentials"
