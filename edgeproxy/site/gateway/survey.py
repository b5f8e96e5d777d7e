"""Finds out who answers for each gateway address: nobody, a member, or a *stranger*, which is any other host.

A *look* is one round of ARP probes or neighbour solicitations, and a `Sighting` its result for one address.
The survey also learns which links hear nothing, and which LANs the other members are on.
"""

import asyncio
import random
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from msgspec import Struct

from edgeproxy.host.facts import Link
from edgeproxy.host.links import read_neighbours, read_packet_counts
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.site.gateway.eligibility import link_obstacle
from edgeproxy.site.gateway.hearing import Hearing
from edgeproxy.site.gateway.lan import Lans
from edgeproxy.site.gateway.link_reports import LinkReports, Report
from edgeproxy.site.gateway.placement import Reach
from edgeproxy.site.gateway.plan import Plan
from edgeproxy.site.gateway.timings import Timings

_PROBES = 3  # For an address that is new or in doubt, as in RFC 5227.
_WITNESSES = 4  # The members, and the neighbours, that are asked at a time on a quiet link.


class Sighting(Struct, frozen=True):
    member: str = ""
    stranger: str = ""  # Its MAC.
    link: int = 0  # The index of the link that was asked on.


class Survey:
    def __init__(self, problems: Problems, timings: Timings, changed: Callable[[], None]) -> None:
        self.sightings: dict[str, Sighting] = {}
        self.unheard: dict[str, int] = {}  # By address: looks in a row at which a silent member answered.
        self.hearing, self._lans = Hearing(), Lans()
        self.reports = LinkReports(self._own_report, changed, self._report_arrived_by)
        self._problems, self._timings, self._changed = problems, timings, changed
        self._plan, self._silent, self._held = Plan(), frozenset[str](), dict[str, int]()
        self._rivals: dict[str, str] = {}  # By address, a live member that holds it although this node does.
        self._macs: dict[str, set[bytes]] = {}  # Those that last answered for each member's Node address.
        self._look_now, self._listen_now = Wakeup(), Wakeup()

    def follow(self, plan: Plan, silent: frozenset[str], held: Mapping[str, int]) -> None:
        """`silent` are the members that do not answer at their Nodes' addresses."""
        old, self._plan = self._plan, plan
        if (old.placements, old.cut_off, old.roster) != (plan.placements, plan.cut_off, plan.roster):
            self._look_now()
            self._listen_now()
        if (self._silent, self._held) != (silent, held):
            # The other holder can only now see this one, and both must count their looks from the same time.
            for address in held.keys() - self._held.keys():
                if address in self.unheard:
                    self.unheard[address] = 0
            self._silent, self._held = silent, dict(held)
            self._look_now()
        indexes = {address: link.index for address, link in plan.links.items()}
        self.sightings = {
            address: seen
            for address, seen in self.sightings.items()
            if address in plan.services and (seen.stranger or indexes.get(address) == seen.link)
        }

    async def run(self) -> None:
        try:
            await run_together(
                {"gateway-lan": self._keep_looking(), "gateway-hearing": self._keep_listening()}
            )
        finally:
            self._lans.keep_only(())
            self.reports.close()

    async def _keep_looking(self) -> None:
        timings, news = self._timings, True
        while True:
            plan, failure = self._plan, None
            self._lans.keep_only(filter(None, [*plan.links.values(), plan.own_link]) if plan.links else ())
            self._rivals = {key: name for key, name in self._rivals.items() if name not in self.reports.heard}
            if plan.placements and plan.roster.own and plan.roster.peers:
                self.reports.exchange(plan.roster.own, plan.roster.peers)
            else:
                self.reports.close()
            try:
                if plan.links:
                    await self._look(plan)
            except OSError as error:
                failure = f"cannot ask the LAN whether they are free: {error.strerror}"
            self._problems.set("GatewayFailed", "gateway addresses", failure)
            # Two groups that were given one address may both give it up. The jitter lets one retake it first.
            pause = max(timings.look, len(plan.roster.peers) / 4) * random.uniform(1, 2)
            if plan.cut_off:
                pause = timings.urgent_look * random.uniform(0.5, 1.5)
            elif self.unheard:  # No jitter: the count of looks decides which of two holders gives way.
                pause = timings.urgent_look
            elif news:
                pause = timings.election
            news = await self._look_now.wait(pause if plan.placements else None)

    async def _look(self, plan: Plan) -> None:
        """An address that could not be asked about keeps its last sighting."""
        links, peers, wait = plan.links, plan.roster.peers, self._timings.answer
        routine = links.keys() <= self.sightings.keys() and not (plan.cut_off or self.unheard)
        found = await self._lans.who_has(links.items(), 1 if routine else _PROBES, wait)
        self._macs = {name: macs for name, macs in self._macs.items() if name in peers}
        if set().union(*found.values()) - self._names().keys():
            # Unless `arp_ignore` is set, a member answers for its Node's address on all of its links.
            questions = {(peer.address, link) for peer in peers.values() for link in links.values()}
            theirs = await self._lans.who_has(questions, 2, wait)
            self._macs |= {name: macs for name, peer in peers.items() if (macs := theirs.get(peer.address))}
        names = self._names()
        for address, macs in found.items():
            self.sightings[address] = Sighting(
                min((names[mac] for mac in macs if names.get(mac)), default=""),
                min((mac.hex(":") for mac in macs if mac not in names), default=""),
                links[address].index,
            )
        await self._find_rivals(links, names)
        self.unheard = {
            address: self.unheard.get(address, 0) + 1
            for address, seen in self.sightings.items()
            if seen.member in self._silent or address in self._rivals
        }
        self._changed()

    async def _find_rivals(self, links: Mapping[str, Link], names: Mapping[bytes, str]) -> None:
        """A member that is alive, and goes on holding beside this node, is behind a firewall that drops VRRP.

        It stays a rival until it stops answering, or until a report from it shows that VRRP passes.
        """
        suspects = [
            (address, link)
            for address, link in links.items()
            if (address in self._held or address in self._rivals)
            and self.sightings.get(address, Sighting()).member
        ]
        wait = self._timings.quick_answer
        found = await self._lans.who_has(suspects, _PROBES, wait, override_only=True) if suspects else {}
        self._rivals = {
            address: names[mac]
            for address, macs in found.items()
            for mac in macs
            if names.get(mac) and names[mac] not in self._silent | self.reports.heard
        }

    def _names(self) -> dict[bytes, str]:
        """The members by their MACs. A node with two links on one LAN hears its own answers: those are ""."""
        reported = [(name, report.macs) for name, report in self.reports.by_member.items()]
        return {
            mac: name
            for name, macs in [*self._macs.items(), *reported, ("", self._plan.macs)]
            for mac in macs
        }

    async def _keep_listening(self) -> None:
        while True:
            own, members = self._plan.own_link, [peer.address for peer in self._plan.roster.peers.values()]
            questions = {link: address for address, link in self._plan.links.items() if link != own}
            if not (questions and own and members):
                self.hearing = Hearing()
                await self._listen_now.wait()
                continue
            earlier = self.hearing.silent
            with suppress(OSError):  # A link has just gone.
                await self._listen({link.index: link for link in (own, *questions)}, members)
                for link, address in questions.items():  # The members hear these even if nobody answers.
                    self._lans.on(link).ask(address)
            if self.hearing.silent != earlier:
                self._changed()
            await asyncio.sleep(self._timings.hearing)

    async def _listen(self, links: Mapping[int, Link], members: Collection[str]) -> None:
        counts = await in_thread(read_packet_counts, links)
        self.hearing.note({link: each.received for link, each in counts.items()}, self._held.values())
        quiet = [link for index, link in links.items() if self.hearing.is_quiet(index)]
        neighbours = await in_thread(read_neighbours) if quiet else {}
        for link in quiet:
            for hosts in (list(members), neighbours.get(link.index, [])):
                for address in random.sample(hosts, min(_WITNESSES, len(hosts))):
                    self._lans.on(link).ask(address)

    def _own_report(self) -> Report:
        plan, routers = self._plan, {}
        for address, each in plan.placements.items():
            at_home = not each.obstacle and each.link == plan.own_link
            lan = (Reach.OWN_LAN if at_home else Reach.OTHER_LAN) if each.known else Reach(0)
            hindered = link_obstacle(each, self.reports.reaches(plan.ids[address]), plan.roster.peers)
            routers[plan.ids[address]] = lan if hindered else lan | Reach.SERVES
        return Report(frozenset(link.mac for link in plan.links.values()), routers)

    def _report_arrived_by(self, index: int) -> None:
        """Two links on one LAN both answer ARP, but keepalived hears only the one with the Node's address.

        If a member's packets arrive on the other, correct its ARP cache. Otherwise keepalived would miss its
        adverts, and this node would win beside the true holder.
        """
        own, link = self._plan.roster.own, self._plan.own_link
        if own and link and link.mac and link.index != index and not self._plan.cut_off:
            with suppress(OSError):
                self._lans.on(link).announce(own.address)
