"""All of one node's paths. No I/O.

Theory of operation. Each peer has a state machine, of one of three kinds: to a rendezvous, from a rendezvous
to one of its clients, or between two other nodes. This table makes them, hands each event to the one that it
is for, and runs those that are due. Its owner then takes the actions and carries them out, writes first.

A table lasts as long as its device. The next one starts from that device's entries, or from the endpoints of
a device that has died.
"""

import hashlib
from binascii import b2a_base64
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from edgeproxy.site.wireguard.identity import Identity, is_sound
from edgeproxy.site.wireguard.paths import rendezvous
from edgeproxy.site.wireguard.paths.actions import (
    NEVER,
    Action,
    Reading,
    Release,
    Remove,
    Surroundings,
    Write,
)
from edgeproxy.site.wireguard.paths.messages import (
    Absent,
    Call,
    Endpoint,
    Introduce,
    Locate,
    Located,
    Message,
    Probe,
)
from edgeproxy.site.wireguard.paths.path import Path
from edgeproxy.site.wireguard.paths.rendezvous import ToClient
from edgeproxy.site.wireguard.paths.timings import Timings
from edgeproxy.site.wireguard.paths.to_peer import ToPeer
from edgeproxy.site.wireguard.paths.to_rendezvous import ToRendezvous

# WireGuard drops a packet whose source belongs to another entry. So an address is muted by giving it to an
# entry that nobody can be: this key is a hash, for which no private key is known.
MUTE_KEY = b2a_base64(hashlib.sha256(b"edgeproxy mute").digest()[:31] + b"\0", newline=False).decode()

_BATCH = 10  # Of idle peers, for each `Timings.pace`.
_PEERS_A_READING = 200


class Table:
    """`rendezvous` has their names and ports, in order. `node_addresses` gives those on a Node."""

    def __init__(
        self,
        own: Identity,
        rendezvous: Sequence[tuple[str, int]],
        earlier: Mapping[str, Reading],
        mtus: Mapping[str, int],
        node_addresses: Callable[[str], Iterable[str]],
        random: Callable[[int], bytes],
        timings: Timings,
    ) -> None:
        self.paths: dict[str, Path] = {}
        self.links: dict[int, ToRendezvous] = {}
        self.mtus = dict(mtus)  # By end address, of the narrow paths.
        self._actions: list[Action] = []
        self._around = Surroundings(own, timings, self._actions.append, random)
        self._timings, self._node_addresses, self._earlier = timings, node_addresses, dict(earlier)
        self._rendezvous = {name: (index, port) for index, (name, port) in enumerate(rendezvous)}
        self._own_index = self._rendezvous[own.node][0] if own.node in self._rendezvous else None
        self._addresses: dict[int, Sequence[str]] = {}
        self._by_number: dict[int, Path] = {}
        self._awake: set[Path] = set()  # Those that have had an event, or have a timer running.
        self._callers: dict[str, float] = {}  # Since when.
        self._up: set[int] = set()
        self._muted: tuple[str, ...] = ()
        self._read_at = self._busy_at = self._next_batch = -NEVER
        self._due = NEVER

    @property
    def due(self) -> float:
        """When to call `tick`, if nothing else happens first."""
        return self._due

    @property
    def searching(self) -> bool:
        return any(path.search for path in self._awake)

    def next_reading(self, asked: bool = False) -> float:
        """`asked` says that messages wait, which a rendezvous answers from its reading."""
        busy = (asked and self._own_index is not None) or self._busy_at > self._read_at - self._timings.echo
        pause = self._timings.read_busy * max(1, len(self.paths) / _PEERS_A_READING)
        return self._read_at + (pause if busy else max(self._timings.read_idle, 2 * pause))

    def take(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def follow(
        self, peers: Mapping[str, Identity], lan: Mapping[str, str], callers: Collection[str], now: float
    ) -> None:
        """`lan` has the addresses of the group's members. `callers` are peers only because they called."""
        peers = {name: peer for name, peer in peers.items() if peer.public_key != MUTE_KEY}
        for name in [name for name, path in self.paths.items() if peers.get(name) != path.peer]:
            self._drop(self.paths[name])
        for key in self._earlier.keys() - {peer.public_key for peer in peers.values()}:
            self._actions.append(Remove(key))
        for name, peer in peers.items():
            if not (path := self.paths.get(name)):
                self._add(peer, lan.get(name), now)
            elif isinstance(path, ToPeer):
                path.set_lan(lan.get(name), now)
                self._wake(path)
        if self._earlier:
            self._earlier, ends = {}, {path.end for path in self.paths.values()}
            self.mtus = {end: mtu for end, mtu in self.mtus.items() if end in ends}
        self._callers = {name: self._callers.get(name, now) for name in callers}

    def resolved(self, index: int, addresses: Sequence[str], now: float) -> None:
        self._addresses[index] = addresses
        if link := self.links.get(index):
            link.resolved(addresses, now)

    def observe(self, readings: Mapping[str, Reading], now: float) -> bool:
        """Return whether the device still has every entry."""
        self._read_at = now
        for path in self.paths.values():
            if not (reading := readings.get(path.peer.public_key)):
                return False
            earlier = path.endpoint
            path.observe(reading, now)
            if path.endpoint != earlier and isinstance(path, ToPeer):
                path.traffic_at = max(path.traffic_at, now - self._timings.idle + self._timings.search)
                self._wake(path)
        for name, since in self._callers.items():
            last_use = max(since, self.paths[name].traffic_at) if name in self.paths else since
            if now > last_use + self._timings.release:
                self._actions.append(Release(name))
        return True

    def traffic(self, number: int, large: bool, now: float) -> None:
        if path := self._woken(number):
            self._busy_at = now
            path.traffic(large, now)

    def answered(self, number: int, size: int, now: float) -> None:
        if path := self._woken(number):
            path.answered(size, now)

    def probed(self, probe: Probe, source: Endpoint, now: float) -> None:
        if (path := self._by_number.get(probe.sender)) and path.search:
            path.probed(probe, source, now)

    def caller_in(self, sender: int, message: Message) -> Identity | None:
        """The node that a rendezvous introduces. `follow` must have it before `receive` has the message."""
        from_rendezvous = isinstance(self._by_number.get(sender), ToRendezvous)
        if isinstance(message, Introduce) and from_rendezvous and self._own_index is None:
            caller = Identity(message.node, message.number, message.public_key)
            return caller if is_sound(caller) else None
        return None

    def receive(self, sender: int, message: Message, now: float) -> None:
        if isinstance(path := self._woken(sender), ToClient):
            self._busy_at = now
        if isinstance(message, Call | Locate):
            if isinstance(path, ToClient):
                self._actions += rendezvous.answers(message, path, self._by_number)
        elif isinstance(message, Introduce | Located | Absent):
            if isinstance(path, ToRendezvous) and isinstance(other := self._woken(message.number), ToPeer):
                if not isinstance(message, Introduce):
                    other.told(message, path, now)
                elif other.peer == self.caller_in(sender, message):
                    other.called(path.index, message.afresh, now)
        elif path:
            path.receive(message, now)

    def tick(self, now: float) -> None:
        for link in self.links.values():
            link.tick(now)
        self._follow_links(now)
        batch = _BATCH if now >= self._next_batch else 0
        self._due = NEVER
        muted: list[str] = []
        for path in sorted(self._awake, key=lambda each: each.peer.number):
            # Thousands of idle peers may be due at once, as after a restart.
            is_paced = not (path.in_use(now) or path.search or isinstance(path, ToRendezvous))
            if path.due <= now and (batch or not is_paced):
                path.tick(now)
                batch -= is_paced
                if is_paced and not batch:
                    self._next_batch = now + self._timings.pace
            self._note_mtu(path)
            if isinstance(path, ToPeer) and path.muted_until != NEVER:
                muted += (f"{address}/32" for address, _ in path.vias)
            if (due := path.due) == NEVER and not isinstance(path, ToRendezvous):
                self._awake.discard(path)
            self._due = min(self._due, max(due, self._next_batch) if is_paced else due)
        if tuple(muted) != self._muted:
            self._muted = tuple(muted)
            self._actions.insert(0, Write(MUTE_KEY, allowed=self._muted) if muted else Remove(MUTE_KEY))

    def _follow_links(self, now: float) -> None:
        if (up := {index for index, link in self.links.items() if link.up}) != self._up:
            self._up = up
            for path in self.paths.values():
                if isinstance(path, ToPeer):
                    path.links_changed(now)
                    self._wake(path)

    def _note_mtu(self, path: Path) -> None:
        if path.sizes.narrow:
            self.mtus[path.end] = path.sizes.mtu
        else:
            self.mtus.pop(path.end, None)

    def _add(self, peer: Identity, lan: str | None, now: float) -> None:
        earlier = self._earlier.get(peer.public_key)
        if peer.node in self._rendezvous:
            index, port = self._rendezvous[peer.node]
            path = self.links[index] = ToRendezvous(self._around, peer, index, port, self._own_index is None)
            path.start(earlier, self._addresses.get(index, ()), now)
            self._keep(path)
        elif self._own_index is not None:
            self._keep(client := ToClient(self._around, peer, self._own_index))
            client.start(earlier, now)
        else:
            self._keep(
                other := ToPeer(self._around, peer, self.links, len(self._rendezvous), self._node_addresses)
            )
            other.set_lan(lan, now)
            other.start(earlier, now)

    def _keep(self, path: Path) -> None:
        self.paths[path.peer.node] = self._by_number[path.peer.number] = path
        path.sizes.mtu = self.mtus.get(path.end, path.sizes.mtu)
        self._awake.add(path)

    def _drop(self, path: Path) -> None:
        del self.paths[path.peer.node], self._by_number[path.peer.number]
        self._awake.discard(path)
        self.mtus.pop(path.end, None)
        if isinstance(path, ToRendezvous):
            del self.links[path.index]
        self._actions.append(Remove(path.peer.public_key))

    def _woken(self, number: int) -> Path | None:
        if path := self._by_number.get(number):
            self._awake.add(path)
        return path

    def _wake(self, path: Path) -> None:
        if path.due != NEVER:
            self._awake.add(path)
