"""Makes the end addresses of this node and its peers reach each other.

    directory, host names ─┐                  ┌─▶ device: entries and endpoints
    readings of the device ┼─▶ table of paths ┼─▶ routes: each path's MTU
    the wire's events ─────┘                  └─▶ wire: echoes, messages and probes

One loop does it all in turn, so no reading is older than a write. If the device fails or dies, the loop opens
it again, and a new table goes on from what is known.
"""

import asyncio
import logging
import os
from binascii import a2b_base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from msgspec import structs

from edgeproxy.dataplane.model import WIREGUARD_LINK
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together
from edgeproxy.site.status import WireGuardStatus
from edgeproxy.site.wireguard import routes, status
from edgeproxy.site.wireguard.device import Device, open_device, port_of
from edgeproxy.site.wireguard.directory import Directory
from edgeproxy.site.wireguard.fallback import Fallback
from edgeproxy.site.wireguard.host_names import HostNames
from edgeproxy.site.wireguard.identity import Identity
from edgeproxy.site.wireguard.paths.actions import (
    Echo,
    Reading,
    Release,
    Remove,
    Resolve,
    Say,
    SendProbe,
    UseTls,
    Write,
)
from edgeproxy.site.wireguard.paths.path import doubled
from edgeproxy.site.wireguard.paths.sizes import FULL_SIZE
from edgeproxy.site.wireguard.paths.table import Table
from edgeproxy.site.wireguard.paths.timings import Timings
from edgeproxy.site.wireguard.paths.to_rendezvous import OVER_TLS
from edgeproxy.site.wireguard.userspace import DeviceError
from edgeproxy.site.wireguard.wire import Answered, Event, Heard, Probed, Used, Wire

if TYPE_CHECKING:
    from edgeproxy.site.wireguard.tls.server import TlsServer

DEVICE_FAILING = "WireGuardDeviceFailing"

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.02, 5  # Before the device is opened again.
_QUIET_FAILURES = 4  # A dying wireguard-go may hold its link a moment longer than its socket.
_DEFAULTS = Timings()

log = logging.getLogger(__name__)


class Mesh:
    def __init__(self, context: Context, directory: Directory, timings: Timings = _DEFAULTS) -> None:
        self.observers: list[Callable[[], None]] = []  # Told when an MTU changes. They only mark work.
        config = context.config
        self._context, self._directory, self._timings = context, directory, timings
        self._rendezvous, self._port = config.wireguard.rendezvous, port_of(config)
        names = [each.node for each in self._rendezvous]
        self._own_index = names.index(config.node_name) if config.node_name in names else None
        self._wanted: frozenset[str] = frozenset()
        self._lan: Mapping[str, str] = {}
        self._wake, self._stale = Wakeup(), True
        self._host_names = HostNames(self._rendezvous, config.state_dir, self._inputs_changed)
        self._fallbacks = [
            Fallback(each, self._port, partial(self._nudge, index))
            for index, each in enumerate(self._rendezvous)
        ]
        self._device: Device | None = None
        self._table: Table | None = None
        self._tls_server: TlsServer | None = None
        self._fault: DeviceError | None = None
        self._readings: dict[str, Reading] = {}
        self._mtus: dict[str, int] = {}  # As the routes have them.
        self._failures = 0
        directory.observers.append(self._inputs_changed)

    def want(self, names: Iterable[str], lan: Mapping[str, str] | None = None) -> None:
        """The nodes to which this one sends flows. `lan` has the addresses of those in its group."""
        if (wanted := frozenset(names)) != self._wanted or (lan or {}) != self._lan:
            self._wanted, self._lan = wanted, dict(lan or {})
            self._inputs_changed()

    def mtu(self, name: str) -> int:
        """The largest packet that goes whole to this node's end address."""
        peer = self._directory.get(name) if self._mtus else None
        return self._mtus.get(peer.end, FULL_SIZE) if peer else FULL_SIZE

    def status(self) -> WireGuardStatus:
        own, faults, table = self._directory.own, self._directory.faults, self._table
        node, tls_faults = self._context.config.node_name, [each.fault for each in self._fallbacks]
        names = {*self._wanted, *self._directory.peers, *faults} - {node}
        return WireGuardStatus(
            device=self._device.kind if self._device else "",
            device_fault=str(self._fault or ""),
            device_reason=self._fault.reason if self._fault else "",
            public_key=own.public_key if own else "",
            address=own.end if own else "",
            port=self._port,
            rendezvous=status.of_rendezvous(node, self._rendezvous, table, faults, tls_faults),
            peers=status.of_peers(names, table, faults, _now()),
            tls_server=self._tls_server.status() if self._tls_server else None,
        )

    async def run(self) -> None:
        """For each turn as leader. The device goes on carrying traffic when it ends."""
        await self._directory.loaded()
        await self._host_names.load()
        while not (own := self._directory.own):
            await self._wake.wait()
        jobs = {"wireguard-paths": self._keep_open()}
        jobs |= {f"wireguard-host-{index}": self._host_names.keep(index) for index in self._host_names.named}
        jobs |= {f"wireguard-fallback-{index}": each.run() for index, each in enumerate(self._fallbacks)}
        if self._own_index is not None:
            from edgeproxy.site.wireguard.tls.server import TlsServer

            self._tls_server = TlsServer(self._context, self._port, self._port, own.public_key)
            jobs["wireguard-tls-server"] = self._tls_server.run()
        try:
            await run_together(jobs)
        finally:
            self._readings = {}

    def _inputs_changed(self) -> None:
        self._stale = True
        self._wake()

    def _nudge(self, index: int) -> None:
        if self._table and (link := self._table.links.get(index)):
            link.nudge(_now())
            self._wake()

    async def _keep_open(self) -> None:
        while True:
            try:
                await self._serve()
            except OSError as error:
                self._failures += 1
                if isinstance(error, DeviceError):
                    self._set_fault(error)
                elif self._failures > _QUIET_FAILURES:
                    self._set_fault(DeviceError(DEVICE_FAILING, f"it keeps failing: {error}"))
                elif self._failures == 1:
                    log.info("opening %s again: %s", WIREGUARD_LINK, error)
                await asyncio.sleep(doubled(_FIRST_PAUSE_SECONDS, self._failures - 1, _MAX_PAUSE_SECONDS))

    def _set_fault(self, fault: DeviceError | None) -> None:
        problems = self._context.problems
        if self._fault and not (fault and fault.reason == self._fault.reason):
            problems.clear(self._fault.reason, WIREGUARD_LINK)
        if fault:
            problems.report(fault.reason, WIREGUARD_LINK, str(fault))
        self._fault = fault

    async def _serve(self) -> None:
        """Until the device fails, or this node has another number."""
        own = self._directory.own
        assert own
        with ExitStack() as undo:
            device = await in_thread(self._open, undo)
            link, self._mtus = await in_thread(lambda: (routes.link_index(), routes.read_mtus()))
            table = self._new_table(own, await in_thread(device.read))
            await self._keep_routes(link, own, self._mtus)
            wire = undo.enter_context(closing(Wire(own, self._port, self._timings.echo, self._wake)))
            wire.follow_host()
            died = undo.enter_context(_watching(device.lifeline, self._wake))
            undo.callback(self._forget_device)
            self._device, self._table, self._stale = device, table, True
            self._set_fault(None)
            self._tell_observers()
            mend_at = _now() + self._timings.read_idle
            while self._directory.own == own:
                if died.is_set():
                    raise OSError("wireguard-go has ended")
                await self._step(device, table, wire)
                if is_due := _now() >= mend_at:
                    mend_at, self._failures = _now() + self._timings.read_idle, 0
                    wire.follow_host()
                if is_due or table.mtus != self._mtus:
                    await self._keep_routes(link, own, dict(table.mtus))
                await self._wake.wait(max(0.001, min(table.due, table.next_reading()) - _now()))

    def _open(self, undo: ExitStack) -> Device:
        private_key = a2b_base64(self._directory.private_key_path.read_bytes())
        return undo.enter_context(
            closing(open_device(self._context.config.state_dir, private_key, self._port))
        )

    def _forget_device(self) -> None:
        self._device = self._table = None

    def _new_table(self, own: Identity, found: dict[str, Reading]) -> Table:
        recent = {
            key: each for key, each in self._readings.items() if each.handshake_age < self._timings.session
        }
        earlier = {key: Reading(each.endpoint) for key, each in recent.items()} | found
        places = [(each.node, each.port) for each in self._rendezvous]
        return Table(own, places, earlier, self._mtus, self._addresses_of, os.urandom, self._timings)

    def _addresses_of(self, name: str) -> tuple[str, ...]:
        node = self._context.store.node(name)
        return node.addresses if node else ()

    async def _step(self, device: Device, table: Table, wire: Wire) -> None:
        events = wire.take()
        if _now() >= table.next_reading(any(isinstance(each, Heard) for each in events)):
            self._readings = await in_thread(device.read)
            if not table.observe(self._readings, _now()):
                raise OSError("another program has removed some of its peers")
        for event in events:
            if isinstance(event, Heard) and (caller := table.caller_in(*event)):
                self._directory.introduce(caller)
        if self._stale:
            self._stale = False
            for index in range(len(self._rendezvous)):
                table.resolved(index, self._host_names.addresses(index), _now())
            table.follow(self._directory.peers, self._lan, self._directory.callers, _now())
        for event in events:
            _deliver(event, table, _now())
        table.tick(_now())
        wire.set_probing(table.searching)
        await self._act(device, table, wire)

    async def _act(self, device: Device, table: Table, wire: Wire) -> None:
        changes: list[Write | Remove] = []
        packets: list[Say | Echo | SendProbe] = []
        tls_endpoint = None
        for action in table.take():
            match action:
                case UseTls(index, None):
                    await self._fallbacks[index].stop()
                case UseTls(index, str(address)):
                    await self._fallbacks[index].start(address, table.links[index].peer.public_key)
                    tls_endpoint = self._fallbacks[index].endpoint
                case Write() if action.endpoint == OVER_TLS:
                    changes.append(structs.replace(action, endpoint=tls_endpoint))
                case Write() | Remove():
                    changes.append(action)
                case Resolve(index):
                    self._host_names.look_up(index)
                case Release(name):
                    self._directory.release(name)
                case Say() | Echo() | SendProbe():
                    packets.append(action)
        if changes:
            await in_thread(device.write, changes)
        for packet in packets:
            wire.send(packet)

    async def _keep_routes(self, link: int, own: Identity, mtus: dict[str, int]) -> None:
        goal = list(routes.wanted(link, own, len(self._rendezvous), self._own_index, mtus))
        await in_thread(routes.keep, link, goal, self._own_index is not None)
        if mtus != self._mtus:
            self._mtus = mtus
            self._tell_observers()

    def _tell_observers(self) -> None:
        for observer in self.observers:
            observer()


@contextmanager
def _watching(lifeline: int | None, wake: Wakeup) -> Iterator[asyncio.Event]:
    """The event is set when the device dies."""
    loop, died = asyncio.get_running_loop(), asyncio.Event()

    def on_death(descriptor: int) -> None:
        loop.remove_reader(descriptor)
        died.set()
        wake()

    with ExitStack() as undo:
        if lifeline is not None:
            loop.add_reader(lifeline, on_death, lifeline)
            undo.callback(loop.remove_reader, lifeline)
        yield died


def _deliver(event: Event, table: Table, now: float) -> None:
    match event:
        case Heard(sender, message):
            table.receive(sender, message, now)
        case Answered(sender, size):
            table.answered(sender, size, now)
        case Used(peer, large):
            table.traffic(peer, large, now)
        case Probed(probe, source):
            table.probed(probe, source, now)


def _now() -> float:
    return asyncio.get_running_loop().time()
