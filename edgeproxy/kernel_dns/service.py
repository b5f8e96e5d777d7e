"""Loads the program while this agent leads, and keeps its maps and filters right.

Each turn as leader loads a program of its own, fills its maps, and only then replaces the filters of the
agent before. Nothing is removed at the end of a turn: the filters keep their program and maps, and go on
answering. They stop by themselves in three cases, for which see `is_in_charge` and `expires` in the C:

- an agent that knows nothing of them holds the DNS socket;
- no agent holds it, and the link `edgeproxy0` has been deleted;
- no agent has renewed the lease.
"""

import asyncio
import errno
import logging
import math
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from msgspec import Struct

from edgeproxy.cluster.records import Key, Record
from edgeproxy.dataplane.dns.service import DnsPath
from edgeproxy.dataplane.model import DNS_LINK
from edgeproxy.dataplane.progress import Progress
from edgeproxy.dns.cache import Resolved
from edgeproxy.dns.message import Question
from edgeproxy.dns.server import DnsServer
from edgeproxy.host import capabilities, tc
from edgeproxy.host.links import read_packet_counts
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.host.netlink import u32
from edgeproxy.kernel_dns import filters, layout
from edgeproxy.kernel_dns.clients import Client, clients_of
from edgeproxy.kernel_dns.libbpf import Program
from edgeproxy.kernel_dns.mirror import Mirror
from edgeproxy.runtime.config import DnsConfig
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.errors import FatalError
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.scope.choice import ScopedService

OBJECT = Path(__file__).with_name("responder.bpf.o")

_SUBJECT = "DNS in the kernel"
_KERNEL_LACKS_IT = (errno.ENOENT, errno.EOPNOTSUPP)  # From tc, for a kind of qdisc or filter.

log = logging.getLogger(__name__)


class Timings(Struct, frozen=True):
    step: float = 0.002  # Of writing names, before the loop gets a turn.
    check: float = 5.0  # Between checks for drift, and between tries of what has failed.
    # A new link is left to its network plugins for this long. The `bandwidth` plugin adds an ingress qdisc,
    # and fails the pod if the link has one already.
    new_link: float = 3.0
    lull: float = 1.0  # In an upgrade, a link gets its qdisc only after this long with no packet to its pod.
    lease: float = 86400  # How long the answers outlast the agent. It bounds the harm of a forgotten filter.


class KernelDns:
    def __init__(
        self,
        context: Context,
        host: HostMonitor,
        path: DnsPath,
        progress: Progress,
        server: DnsServer | None,
        upgrading: Callable[[], bool],
        timings: Timings = Timings(),  # noqa: B008
    ) -> None:
        self.why_off = _ruled_out(context.config.dns)
        self.links: set[int] = set()  # Those that run our program.
        self._placed = False
        self._context, self._host, self._path, self._progress = context, host, path, progress
        self._server, self._upgrading, self._timings = server, upgrading, timings
        self._required = context.config.dns.kernel == "on"
        self._program: Program | None = None
        self._mirror: Mirror | None = None
        self._answered_before = 0  # In earlier turns.
        self._ready_at: dict[int, float] | None = None  # When each link may get a filter.
        self._in_use: dict[int, int] = {}  # The links that await a lull, and their last counts of packets.
        self._names_changed, self._clients_changed = Wakeup(), Wakeup()
        host.observers.append(self._clients_changed)
        if server and not self.why_off:
            path.observers.append(self._clients_changed)
            context.view.observers.append(self._service_changed)
            context.store.observers.append(self._object_changed)
            server.responder.on_cached = self._asked_again
            server.responder.on_flush.append(self._flush)

    @property
    def answered(self) -> int:
        count = self._program.map("scratch").sum_over_cpus(layout.FIRST) if self._program else 0
        return self._answered_before + count

    @property
    def settled(self) -> bool:
        """Whether the first filters are in place. A link drops packets while it gets its qdisc."""
        return self._placed or bool(self.why_off)

    def answers_for(self, service: Key) -> bool:
        return bool(self._mirror and self.links and self._mirror.holds(service))

    async def open(self) -> None:
        """Under `--dns-kernel on`, raise FatalError before this agent takes over from one that works."""
        if self._required:
            self._program = await self._load()

    async def run(self) -> None:
        if not self.why_off:
            await self._progress.tried.wait()  # The first rules matter more.
            self._program = self._program or await self._load()
        if not (self._program and self._server):
            while not self._host.known:
                await self._clients_changed.wait()
            await in_thread(filters.detach, self._veths())
            await asyncio.Future()
            return
        with closing(self._program) as program:
            try:
                self._mirror = Mirror(program, self._context.view, self._server.zone, self._timings.lease)
                await self._in_steps(self._mirror.catch_up())
                await run_together(
                    {"names": self._keep_names(self._mirror), "filters": self._keep_filters(program)}
                )
            finally:
                self._answered_before = self.answered
                self._program, self._mirror, self.links = None, None, set()

    async def _load(self) -> Program | None:
        try:
            return await in_thread(Program, OBJECT)
        except OSError as error:
            self._give_up(_why_it_did_not_load(error))
            return None

    def _give_up(self, cause: str) -> None:
        if self._required:
            raise FatalError(f"--dns-kernel on: {cause}")
        if cause != self.why_off:
            self.why_off = cause
            log.info("the agent answers all DNS itself, and the kernel none: %s", cause)

    async def _in_steps(self, work: Iterator[None]) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._timings.step
        for _ in work:
            if loop.time() >= deadline:
                await asyncio.sleep(0)
                deadline = loop.time() + self._timings.step

    async def _keep_names(self, mirror: Mirror) -> None:
        loop, due = asyncio.get_running_loop(), 0.0
        while True:
            await self._in_steps(mirror.catch_up())
            if loop.time() >= due:
                await self._in_steps(mirror.retry())
                mirror.renew()
                due = loop.time() + self._timings.check
            message = f"some names are not in its map ({mirror.failure}), so the agent gives all denials"
            self._context.problems.set("KernelDnsIncomplete", _SUBJECT, mirror.failure and message)
            await self._names_changed.wait(due - loop.time())

    async def _keep_filters(self, program: Program) -> None:
        loop, due, written = asyncio.get_running_loop(), 0.0, set[Client]()
        name, tidied = f"{filters.NAME}-{os.urandom(4).hex()}", False
        if self._upgrading():
            with suppress(OSError):  # This kernel has no tc, which `_attach` reports.
                self._in_use = dict.fromkeys(set(self._veths()) - await in_thread(tc.links_with_qdisc), -1)
        while True:
            checked = self._path.settled
            written = self._write_clients(program, written)
            now, veths = loop.time(), self._veths()
            known = dict.fromkeys(veths, -math.inf) if self._ready_at is None else self._ready_at
            later = now + self._timings.new_link  # For the links that are new since the start.
            ready_at = self._ready_at = {link: known.get(link, later) for link in veths}
            wanted = {each.link for each in written}
            ready = {link for link in wanted if ready_at[link] <= now}
            for link in await self._still_in_use(ready):
                ready.remove(link)
                ready_at[link] = loop.time() + self._timings.lull
            if is_due := now >= due:
                due = now + self._timings.check
            await self._attach(ready if is_due else ready - self.links, program, name)
            unwanted = self.links - wanted
            # Once it is known which links this agent serves, the last agent's filters go from the others.
            if checked and not tidied:
                unwanted, tidied = set(veths) - wanted, True
            if unwanted:
                await in_thread(filters.detach, unwanted)
                self.links -= unwanted
            self._placed |= checked
            await self._clients_changed.wait(min([due, *(ready_at[each] for each in wanted - ready)]) - now)

    async def _still_in_use(self, links: set[int]) -> set[int]:
        """A link drops packets while it gets its qdisc, and an upgrade must lose none."""
        if not (watched := links & self._in_use.keys()):
            return set()
        counts = await in_thread(read_packet_counts, watched)
        before = {link: self._in_use.pop(link) for link in watched}
        self._in_use |= {link: each.sent for link, each in counts.items() if each.sent != before[link]}
        return watched & self._in_use.keys()

    def _write_clients(self, program: Program, written: set[Client]) -> set[Client]:
        clients = program.map("clients")
        wanted = clients_of(self._host.facts, self._path.open_paths())
        for each in written - wanted:
            clients.discard(layout.client_key(each.link, each.dns_address))
        for each in wanted - written:
            key = layout.client_key(each.link, each.dns_address)
            try:
                clients.put(key, layout.client_value(each.gateway, each.mtu))
            except OSError:  # Python answers it, and the next round tries again.
                wanted.remove(each)
        with suppress(OSError):  # The link has just been deleted, and the agent is putting it back.
            program.map("dns_link").put(layout.FIRST, u32(socket.if_nametoindex(DNS_LINK)))
        return wanted

    async def _attach(self, links: set[int], program: Program, name: str) -> None:
        failures = await in_thread(filters.attach, links, program.descriptor, name) if links else {}
        self.links = (self.links | links) - failures.keys()
        lacking = [each for each in failures.values() if each.errno in _KERNEL_LACKS_IT]
        if lacking and not self.links:
            self._give_up("this kernel lacks tc's clsact qdisc or bpf filter")
            return
        self.why_off = "" if self.links else self.why_off
        names = {each.index: each.name for each in self._host.facts.links}
        causes = ", ".join(f"{names.get(link)} ({error.strerror})" for link, error in [*failures.items()][:3])
        message = f"cannot add its filter to {causes}, so the agent answers the pods there"
        self._context.problems.set("KernelDnsUnattached", _SUBJECT, causes and message)

    def _veths(self) -> list[int]:
        return [link.index for link in self._host.facts.links if link.kind == "veth"]

    def _service_changed(self, old: ScopedService | None, new: ScopedService | None) -> None:
        if self._mirror:
            self._mirror.service_changed(old, new)
            self._names_changed()

    def _object_changed(self, old: Record | None, new: Record | None) -> None:
        if self._mirror:
            self._mirror.object_changed(old, new)
            if self._mirror.has_work:
                self._names_changed()

    def _asked_again(self, question: Question, resolved: Resolved) -> None:
        if self._mirror and self.links:
            self._mirror.remember(question, resolved)

    def _flush(self) -> None:
        if self._mirror:
            self._mirror.flush()
            self._names_changed()


def _ruled_out(config: DnsConfig) -> str:
    flags = {
        "--no-dns": not config.enabled,
        "--dns-kernel off": config.kernel == "off",
        "--dns-conntrack": config.conntrack,
        "--dns-log-queries": config.log_queries,
    }
    return next((flag for flag, is_given in flags.items() if is_given), "")


def _why_it_did_not_load(error: OSError) -> str:
    if error.errno is None:  # From the dynamic loader.
        return f"install the package libbpf1 ({error})"
    if error.errno != errno.EPERM:
        return f"its eBPF program does not load ({error.strerror})"
    if capabilities.missing("BPF"):
        return "the agent lacks the capability BPF"
    return (
        "loading eBPF is not permitted: in a user namespace, by a security profile,"
        " or before Linux 5.11 by the limit on locked memory"
    )
