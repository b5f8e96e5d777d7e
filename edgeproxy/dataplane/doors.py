"""Which frontend holds each door, when several Services claim it. No I/O."""

from edgeproxy.cluster.records import Key
from edgeproxy.dataplane.model import Door, Frontend


class Doors:
    def __init__(self) -> None:
        self.holders: dict[Door, Frontend] = {}
        self._claims: dict[Key, tuple[Frontend, ...]] = {}
        self._losers: dict[Door, list[Frontend]] = {}

    def held_by(self, service: Key) -> list[Frontend]:
        return [claim for claim in self._claims.get(service, ()) if self.holders[claim.door] is claim]

    def lost_by(self, service: Key) -> list[Frontend]:
        """The frontends of other Services that hold a door that this one claims."""
        holders = (self.holders[claim.door] for claim in self._claims.get(service, ()))
        return [holder for holder in holders if holder.service != service]

    def claim(self, service: Key, frontends: tuple[Frontend, ...]) -> tuple[set[Door], set[Key]]:
        """Replace a Service's claims. Return the doors that may have changed, and the rivals for them."""
        before = self._claims.get(service, ())
        if before == frontends:
            return set(), set()
        if frontends:
            self._claims[service] = frontends
        else:
            del self._claims[service]
        own = {frontend.door: frontend for frontend in frontends}
        doors = own.keys() | {frontend.door for frontend in before}
        rivals: set[Key] = set()
        for door in doors:
            known = (self.holders.pop(door, None), *self._losers.pop(door, ()))
            claims = [claim for claim in known if claim and claim.service != service]
            rivals.update(claim.service for claim in claims)
            if door in own:
                claims.append(own[door])
            if claims:
                self.holders[door], *losers = sorted(claims, key=_rank)
                if losers:
                    self._losers[door] = losers
        return doors, rivals


def _rank(claim: Frontend) -> tuple[bool, str, Key]:
    """The same on every node: a ClusterIP first, then the oldest Service, then the first by name."""
    return not claim.is_cluster_ip, claim.created, claim.service
