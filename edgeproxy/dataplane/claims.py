"""Which frontend holds each VIP, when several Services claim it. No I/O."""

from collections.abc import Iterator, Mapping
from itertools import chain

from edgeproxy.cluster.records import Key
from edgeproxy.dataplane.model import Frontend, Vip


class Claims:
    def __init__(self) -> None:
        self.holders: dict[Vip, Frontend] = {}
        self._claims: dict[Key, tuple[Frontend, ...]] = {}
        self._losers: dict[Vip, list[Frontend]] = {}

    def held_by(self, service: Key) -> list[Frontend]:
        return [claim for claim in self._claims.get(service, ()) if self.holders.get(claim.vip) is claim]

    def lost_by(self, service: Key) -> Frontend | None:
        """A frontend of another Service that holds a VIP that this one claims."""
        holders = (self.holders.get(claim.vip) for claim in self._claims.get(service, ()))
        return next((holder for holder in holders if holder and holder.service != service), None)

    def claim(self, service: Key, frontends: Mapping[Vip, Frontend]) -> Iterator[tuple[Vip, list[Key]]]:
        """Replace a Service's claims, one VIP at a time. Yield each VIP, and its other claimants."""
        before, after = self._claims.get(service, ()), tuple(frontends.values())
        if before == after:
            return
        for vip in chain(frontends, (each.vip for each in before if each.vip not in frontends)):
            known = (self.holders.pop(vip, None), *self._losers.pop(vip, ()))
            rivals = [claim for claim in known if claim and claim.service != service]
            if claims := [*rivals, frontends[vip]] if vip in frontends else rivals:
                self.holders[vip], *losers = sorted(claims, key=_rank)
                if losers:
                    self._losers[vip] = losers
            yield vip, [claim.service for claim in rivals]
        if after:
            self._claims[service] = after
        else:
            del self._claims[service]


def _rank(claim: Frontend) -> tuple[bool, str, Key]:
    """The same on every node: a ClusterIP first, then the oldest Service, then the first by name."""
    return not claim.is_cluster_ip, claim.created, claim.service
