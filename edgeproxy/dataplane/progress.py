"""How far the data plane has come, for the parts whose work must wait for the rules."""

import asyncio


class Progress:
    """Both events are cleared when this agent stops leading."""

    def __init__(self) -> None:
        self.tried = asyncio.Event()  # The first write of the cluster's state has ended, well or badly.
        self.programmed = asyncio.Event()  # The kernel has had that state.
