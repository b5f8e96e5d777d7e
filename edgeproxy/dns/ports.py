"""Which port to listen on.

A socket on port 53 of any address keeps dnsmasq, Pi-hole and their like from binding 0.0.0.0:53, and theirs
keeps ours from binding. So the agent listens on a spare port, and the packet rules lead port 53 there.

Rules that cannot rewrite a port must translate the flow, which takes conntrack. Under those, UDP stays on
port 53 and shares it, as dnsmasq allows, until some server will not share.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

from edgeproxy.scope.dns_addresses import DNS_PORT, SPARE_DNS_PORT

Steering: TypeAlias = Literal["none", "translates", "rewrites"]  # What the rules can do to a query's port.

# Its presence keeps the agent off port 53 after a reboot too, when the other server may start second.
GAVE_WAY_FILE = "dns-port-53-is-taken"

log = logging.getLogger(__name__)


class Ports:
    def __init__(self, state_dir: Path) -> None:
        self.steering: Steering = "none"
        self._file, self._gave_way = state_dir / GAVE_WAY_FILE, False

    def choices(self, protocol: str) -> tuple[int, ...]:
        """In order of preference."""
        if self.steering == "none":
            return (DNS_PORT,)
        gave_way = self._gave_way or os.access(self._file, os.F_OK)
        if self.steering == "rewrites" or protocol == "tcp" or gave_way:
            return (SPARE_DNS_PORT,)
        return (DNS_PORT, SPARE_DNS_PORT)

    def give_way(self) -> bool:
        """Stop choosing port 53. Return whether that changes anything."""
        if len(self.choices("udp")) == 1:
            return False
        log.info("another server needs UDP port 53, so queries are translated to port %d", SPARE_DNS_PORT)
        self._gave_way = True
        with suppress(OSError):
            self._file.touch()
        return True
