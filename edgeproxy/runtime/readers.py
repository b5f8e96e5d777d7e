"""Reading from a socket that can report an error, and still work afterwards.

uvloop calls such a socket's reader one last time, and then silently drops it. It happens when a netlink
buffer overflows, when a packet socket's link goes down, and when a UDP socket's peer refuses a datagram.
"""

import asyncio
from collections.abc import Callable


def keep_reading(descriptor: int, read: Callable[[], None]) -> None:
    """Like the loop's `add_reader`, and ended by its `remove_reader`."""
    loop = asyncio.get_running_loop()

    def on_ready() -> None:
        # Every time, since a send may have taken the error that would show this to be the last call.
        loop.remove_reader(descriptor)
        loop.add_reader(descriptor, on_ready)
        read()

    loop.add_reader(descriptor, on_ready)
