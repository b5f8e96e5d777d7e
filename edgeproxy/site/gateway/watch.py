"""Finds out who answers for the gateway addresses: nobody, a member, or a stranger."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec import Struct

from edgeproxy.host.facts import Link
from edgeproxy.site.gateway.lan import Lan
from edgeproxy.site.members import Member

_WAIT_SECONDS = 0.25


class Sighting(Struct, frozen=True):
    member: str = ""
    stranger: str = ""  # Its MAC.
    link: int = 0  # The index of the link that was asked on.


class Watch:
    def __init__(self) -> None:
        self._lans: dict[int, Lan] = {}
        self._members: dict[str, set[bytes]] = {}  # The MACs that last answered for each member's address.

    def lan(self, link: Link) -> Lan:
        if link.index not in self._lans:
            self._lans[link.index] = Lan(link)
        return self._lans[link.index]

    def keep_only(self, links: Iterable[Link]) -> None:
        names = {link.index: link.name for link in links}
        for index in [index for index, lan in self._lans.items() if names.get(index) != lan.name]:
            self._lans.pop(index).close()

    async def look(
        self,
        links: Mapping[str, Link],
        peers: Mapping[str, Member],
        reported: Callable[[], Mapping[bytes, str]],
        times: int,
    ) -> dict[str, Sighting]:
        """An address that could not be asked about is left out.

        `reported` gives the members' names by the MACs that they have told of, and "" for this node's own.
        """
        self._members = {name: macs for name, macs in self._members.items() if name in peers}
        found = await self._ask(links.items(), times)
        if set().union(*found.values()) - set().union(reported(), *self._members.values()):
            # Unless `arp_ignore` is set, a member answers for its Node's address on all of its links.
            used = {link.index: link for link in links.values()}.values()
            theirs = await self._ask([(peer.address, link) for peer in peers.values() for link in used], 2)
            self._members |= {
                name: macs for name, peer in peers.items() if (macs := theirs.get(peer.address))
            }
        names = {mac: name for name, macs in self._members.items() for mac in macs} | dict(reported())
        return {
            address: Sighting(
                min((names[mac] for mac in macs if names.get(mac)), default=""),
                min((mac.hex(":") for mac in macs if mac not in names), default=""),
                links[address].index,
            )
            for address, macs in found.items()
        }

    async def _ask(self, questions: Collection[tuple[str, Link]], times: int) -> dict[str, set[bytes]]:
        self._answers()  # Those that wait are old.
        asked = {(address, link.index) for address, link in questions}
        found: dict[str, set[bytes]] = {}
        for _ in range(times):
            for address, link in questions:
                if self.lan(link).ask(address):
                    found.setdefault(address, set())
            await asyncio.sleep(_WAIT_SECONDS)
            for index, address, mac in self._answers():
                if (address, index) in asked:
                    found.get(address, set()).add(mac)
        return found

    def _answers(self) -> list[tuple[int, str, bytes]]:
        return [(index, *answer) for index, lan in self._lans.items() for answer in lan.answers()]
