"""Endpoint IDs: the numbers by which the kernel knows an endpoint when a flow needs more than its address.

The affinity set remembers each client's endpoint by its ID, and the hop sets list the IDs that need each bit
of a hop's mark. One endpoint of one Service port has one ID, so affinity spans all frontends of that port.
An endpoint that leaves and returns gets a new ID, so it does not win back the clients that have moved on.
No I/O.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

from edgeproxy.cluster.records import Key
from edgeproxy.dataplane.model import Frontend, Target

ID_BYTES = 4

ServicePort: TypeAlias = tuple[Key, str, str]  # The Service, the port's name, and its protocol.


def port_of(frontend: Frontend) -> ServicePort:
    return frontend.service, frontend.port_name, frontend.vip.protocol


class EndpointIds:
    def __init__(self) -> None:
        self._ids: dict[ServicePort, dict[Target, bytes]] = defaultdict(dict)
        self._users: dict[bytes, int] = {}  # How many frontends use each ID.

    def of(self, port: ServicePort, targets: Iterable[Target]) -> list[bytes]:
        return list(map(self._ids.get(port, {}).__getitem__, targets))

    def inherit(self, port: ServicePort, target: Target, endpoint_id: bytes) -> None:
        """It does nothing if either already has a partner."""
        if endpoint_id not in self._users and target not in self._ids[port]:
            self._ids[port][target], self._users[endpoint_id] = endpoint_id, 0

    def acquire(self, port: ServicePort, targets: Iterable[Target]) -> None:
        ids, users = self._ids[port], self._users
        for target in targets:
            endpoint_id = ids.get(target) or ids.setdefault(target, self._unused())
            users[endpoint_id] = users.get(endpoint_id, 0) + 1

    def release(self, port: ServicePort, targets: Iterable[Target]) -> None:
        ids, users = self._ids[port], self._users
        for target in targets:
            users[ids[target]] -= 1
            if not users[ids[target]]:
                del users[ids.pop(target)]
        if not ids:
            del self._ids[port]

    def _unused(self) -> bytes:
        """An ID travels as the first packet's priority, which queues read as a traffic class, MAJOR:MINOR.

        With its low four bits clear, they treat it as they treat the default. 0 and ffff are special.
        """
        while True:
            number = random.getrandbits(28) << 4
            endpoint_id = number.to_bytes(ID_BYTES, sys.byteorder)
            if 0 < number >> 16 < 0xFFFF and number & 0xFFFF and endpoint_id not in self._users:
                return endpoint_id
