"""Endpoint IDs: the numbers by which the kernel knows an endpoint when a flow needs more than its address.

The affinity set remembers each client's endpoint by its ID, and the hop sets list the IDs that need each bit
of a hop's mark. One endpoint of one Service port has one ID, so affinity spans all frontends of that port.
An endpoint that leaves and returns gets a new ID, so it does not win back the clients that have moved on.
No I/O.
"""

import random
import re
from collections import Counter
from collections.abc import Mapping
from typing import TypeAlias

from edgeproxy.cluster.records import Key
from edgeproxy.dataplane.model import Balance, Frontend, Target

# The ids that the kernel holds, by the key of a VIP and the "address . port" of a target.
Inherited: TypeAlias = Mapping[tuple[str, str], list[str]]

_ELEMENT = re.compile(r"([^\s,{][^,{]*?) \. ([0-9a-f]+:[0-9a-f]+) : ([^\s,]+ \. \d+)")


def parse_listing(listing: str) -> dict[tuple[str, str], list[str]]:
    """From a listed map: the ids at each VIP's key, for each "address . port"."""
    found: dict[tuple[str, str], list[str]] = {}
    for vip, number, target in _ELEMENT.findall(listing.partition("elements =")[2]):
        found.setdefault((vip, target), []).append(number)
    return found


class EndpointIds:
    def __init__(self) -> None:
        self._ids: dict[tuple[Key, str, str, Target], str] = {}
        self._users: Counter[tuple[Key, str, str, Target]] = Counter()
        self._taken: set[str] = set()

    def of(self, frontend: Frontend, target: Target) -> str:
        return self._ids[_holder(frontend, target)]

    def inherit(self, frontend: Frontend, vip_key: str, inherited: Inherited) -> None:
        """Take over the ids that the kernel has, and with them every client's affinity."""
        for balance in frontend.balances():
            for target in balance.targets:
                holder = _holder(frontend, target)
                for number in inherited.get((vip_key, f"{target.address} . {target.port}"), ()):
                    if holder not in self._ids and number not in self._taken:
                        self._ids[holder] = number
                        self._taken.add(number)

    def count(self, frontend: Frontend, balance: Balance, step: int) -> list[str]:
        """Return each target's ID, also if that was its last user."""
        ids = []
        for target in balance.targets:
            holder = _holder(frontend, target)
            if holder not in self._ids:
                self._ids[holder] = self._draw()
            ids.append(self._ids[holder])
            self._users[holder] += step
            if not self._users[holder]:
                del self._users[holder]
                self._taken.remove(self._ids.pop(holder))
        return ids

    def _draw(self) -> str:
        # An ID travels as the first packet's priority. With its low four bits clear, queues treat it
        # as they treat the default.
        while (
            number := f"{random.randrange(1, 0xFFFF):x}:{random.randrange(1, 0xFFF) << 4:x}"
        ) in self._taken:
            pass
        self._taken.add(number)
        return number


def _holder(frontend: Frontend, target: Target) -> tuple[Key, str, str, Target]:
    return frontend.service, frontend.port_name, frontend.vip.protocol, target
