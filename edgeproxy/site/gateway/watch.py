"""Finds out who answers for the gateway addresses: nobody, a member, or a stranger."""

import asyncio
from collections.abc import Iterable, Mapping

from msgspec import Struct

from edgeproxy.host.facts import Link
from edgeproxy.site.gateway.lan import Lan
from edgeproxy.site.members import Member

_WAIT_SECONDS = 0.25


class Sighting(Struct, frozen=True):
    member: str = ""
    stranger: str = ""  # Its MAC.


class Watch:
    def __init__(self) -> None:
        self._lans: dict[int, Lan] = {}
        self._members: dict[str, set[bytes]] = {}  # The MACs that last answered for each member's address.

    def lan(self, link: Link) -> Lan:
        if link.index not in self._lans:
            self._lans[link.index] = Lan(link)
        return self._lans[link.index]

    def keep_only(self, links: Iterable[Link]) -> None:
        for index in self._lans.keys() - {link.index for link in links}:
            self._lans.pop(index).close()

    async def look(
        self, links: Mapping[str, Link], peers: Mapping[str, Member], times: int
    ) -> dict[str, Sighting]:
        """An address that could not be asked about is left out."""
        self._members = {name: macs for name, macs in self._members.items() if name in peers}
        found = await self._ask(links.items(), times)
        if set().union(*found.values()) - set().union(*self._members.values()):
            # A member answers for a gateway address from the same MAC as for its own.
            used = {link.index: link for link in links.values()}.values()
            theirs = await self._ask([(peer.address, link) for peer in peers.values() for link in used], 2)
            self._members |= {
                name: macs for name, peer in peers.items() if (macs := theirs.get(peer.address))
            }
        names = {mac: name for name, macs in self._members.items() for mac in macs}
        return {
            address: Sighting(
                min((names[mac] for mac in macs if mac in names), default=""),
                min((mac.hex(":") for mac in macs if mac not in names), default=""),
            )
            for address, macs in found.items()
        }

    async def _ask(self, questions: Iterable[tuple[str, Link]], times: int) -> dict[str, set[bytes]]:
        self._answers()  # Those that wait are old.
        found: dict[str, set[bytes]] = {}
        for _ in range(times):
            for address, link in questions:
                if self.lan(link).ask(address):
                    found.setdefault(address, set())
            await asyncio.sleep(_WAIT_SECONDS)
            for address, mac in self._answers():
                found.get(address, set()).add(mac)
        return found

    def _answers(self) -> list[tuple[str, bytes]]:
        return [answer for lan in self._lans.values() for answer in lan.answers()]
