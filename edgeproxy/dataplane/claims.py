"""Which frontend holds each VIP, when several Services claim it. No I/O."""

from edgeproxy.cluster.records import Key
from edgeproxy.dataplane.model import Frontend, Vip


class Claims:
    def __init__(self) -> None:
        self.holders: dict[Vip, Frontend] = {}
        self._claims: dict[Key, tuple[Frontend, ...]] = {}
        self._losers: dict[Vip, list[Frontend]] = {}

    def held_by(self, service: Key) -> list[Frontend]:
        return [claim for claim in self._claims.get(service, ()) if self.holders[claim.vip] is claim]

    def lost_by(self, service: Key) -> list[Frontend]:
        """The frontends of other Services that hold a VIP that this one claims."""
        holders = (self.holders[claim.vip] for claim in self._claims.get(service, ()))
        return [holder for holder in holders if holder.service != service]

    def claim(self, service: Key, frontends: tuple[Frontend, ...]) -> tuple[set[Vip], set[Key]]:
        """Replace a Service's claims. Return the VIPs that may have changed, and the rivals for them."""
        before = self._claims.get(service, ())
        if before == frontends:
            return set(), set()
        if frontends:
            self._claims[service] = frontends
        else:
            del self._claims[service]
        own = {frontend.vip: frontend for frontend in frontends}
        vips = own.keys() | {frontend.vip for frontend in before}
        rivals: set[Key] = set()
        for vip in vips:
            known = (self.holders.pop(vip, None), *self._losers.pop(vip, ()))
            claims = [claim for claim in known if claim and claim.service != service]
            rivals.update(claim.service for claim in claims)
            if vip in own:
                claims.append(own[vip])
            if claims:
                self.holders[vip], *losers = sorted(claims, key=_rank)
                if losers:
                    self._losers[vip] = losers
        return vips, rivals


def _rank(claim: Frontend) -> tuple[bool, str, Key]:
    """The same on every node: a ClusterIP first, then the oldest Service, then the first by name."""
    return not claim.is_cluster_ip, claim.created, claim.service
