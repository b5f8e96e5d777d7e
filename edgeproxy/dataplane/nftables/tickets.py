"""Tickets: the numbers by which the affinity set remembers a client's endpoint. No I/O.

One endpoint of one Service port has one ticket, so affinity spans all frontends of that port. An endpoint
that leaves and returns gets a new ticket, so it does not win back the clients that have moved on.
"""

import random
import re
from collections import Counter
from collections.abc import Mapping
from typing import TypeAlias

from edgeproxy.cluster.records import Key
from edgeproxy.dataplane.model import Balance, Frontend, Target

# The tickets that the kernel holds, by the key of a VIP and the "address . port" of a target.
Inherited: TypeAlias = Mapping[tuple[str, str], list[str]]

_ELEMENT = re.compile(r"([^\s,{][^,{]*?) \. ([0-9a-f]+:[0-9a-f]+) : ([^\s,]+ \. \d+)")


def parse_listing(listing: str) -> dict[tuple[str, str], list[str]]:
    """From a listed map: the tickets at each VIP's key, for each "address . port"."""
    found: dict[tuple[str, str], list[str]] = {}
    for vip, ticket, target in _ELEMENT.findall(listing.partition("elements =")[2]):
        found.setdefault((vip, target), []).append(ticket)
    return found


class Tickets:
    def __init__(self) -> None:
        self._tickets: dict[tuple[Key, str, str, Target], str] = {}
        self._users: Counter[tuple[Key, str, str, Target]] = Counter()
        self._taken: set[str] = set()

    def of(self, frontend: Frontend, target: Target) -> str:
        return self._tickets[_holder(frontend, target)]

    def inherit(self, frontend: Frontend, vip_key: str, inherited: Inherited) -> None:
        """Take over the tickets that the kernel has, and with them every client's affinity."""
        for balance in frontend.balances():
            for target in balance.targets:
                holder = _holder(frontend, target)
                for ticket in inherited.get((vip_key, f"{target.address} . {target.port}"), ()):
                    if holder not in self._tickets and ticket not in self._taken:
                        self._tickets[holder] = ticket
                        self._taken.add(ticket)

    def count(self, frontend: Frontend, balance: Balance, step: int) -> list[str]:
        """Return each target's ticket, also if that was its last user."""
        tickets = []
        for target in balance.targets:
            holder = _holder(frontend, target)
            if holder not in self._tickets:
                self._tickets[holder] = self._draw()
            tickets.append(self._tickets[holder])
            self._users[holder] += step
            if not self._users[holder]:
                del self._users[holder]
                self._taken.remove(self._tickets.pop(holder))
        return tickets

    def _draw(self) -> str:
        # A ticket travels as the first packet's priority. With its low four bits clear, queues treat it
        # as they treat the default.
        while (
            ticket := f"{random.randrange(1, 0xFFFF):x}:{random.randrange(1, 0xFFF) << 4:x}"
        ) in self._taken:
            pass
        self._taken.add(ticket)
        return ticket


def _holder(frontend: Frontend, target: Target) -> tuple[Key, str, str, Target]:
    return frontend.service, frontend.port_name, frontend.vip.protocol, target
