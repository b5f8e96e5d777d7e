"""What a standby has in place of a source. It opens no connection, and reads no credentials."""

import asyncio
from pathlib import Path

from edgeproxy.runtime.context import State


class NoSource:
    description = "none: this is the standby"
    ca_file: Path | None = None

    def __init__(self, context: State) -> None:
        self.platform = context.config.source.platform

    async def run(self) -> None:
        await asyncio.Future()

    async def read_once(self) -> None:
        pass

    async def create(self, path: str, body: object) -> bool:
        return False
