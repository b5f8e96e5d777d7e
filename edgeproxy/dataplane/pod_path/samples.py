"""Which Services to try as a pod would, and what the outcome shows. No I/O."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from edgeproxy.dataplane.model import Balance, Frontend, Vip
from edgeproxy.dataplane.pod_path.entrances import Entrance
from edgeproxy.scope.dns_addresses import DNS_PORT

_SAMPLES = 3  # Of links, and of Services of each kind. One alone may be dead, or shut by a network policy.


class LostPath(Struct, frozen=True):
    """Every try of one kind was lost."""

    links: tuple[str, ...]
    services: tuple[str, ...]  # As "10.96.0.20:80/tcp".
    family: int
    local: bool  # Their endpoints are on this node.


def choose(
    frontends: Iterable[Frontend], entrances: Collection[Entrance]
) -> dict[tuple[Entrance, Vip], bool]:
    """The paths to try, and whether each stays on this node: a firewall may treat the two kinds apart."""
    vips: dict[tuple[int, bool], list[Vip]] = {}
    for frontend in frontends:
        vip, action = frontend.vip, frontend.action
        if frontend.is_cluster_ip and isinstance(action, Balance) and vip[2:] != ("tcp", DNS_PORT):
            places = {target.local for target in action.targets}
            if vip.protocol == "tcp":
                vips.setdefault((vip.family, places == {True}), []).append(vip)
    ours = [each for each in entrances if each.in_pod_range] or list(entrances)
    return {
        (entrance, vip): local
        for (family, local), kind in vips.items()
        for entrance in [each for each in ours if each.family == family][:_SAMPLES]
        for vip in kind[:_SAMPLES]
    }


def lost(
    chosen: Mapping[tuple[Entrance, Vip], bool], seen: Mapping[tuple[Entrance, Vip], object]
) -> tuple[LostPath, ...]:
    kinds: dict[tuple[int, bool], list[tuple[Entrance, Vip]]] = {}
    for path in seen:
        kinds.setdefault((path[1].family, chosen[path]), []).append(path)
    return tuple(
        LostPath(
            tuple(sorted({entrance.link for entrance, _ in paths})),
            tuple(sorted({str(vip) for _, vip in paths})),
            *kind,
        )
        for kind, paths in sorted(kinds.items())
        if not any(seen[path] for path in paths)
    )
