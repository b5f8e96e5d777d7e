"""Which Services to try as a pod would, and what the outcome shows. No I/O."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from edgeproxy.dataplane.model import Balance, Frontend, Vip
from edgeproxy.dataplane.pod_path.entrances import Entrance, Path
from edgeproxy.scope.dns_addresses import DNS_PORT

_SAMPLES = 3  # Of links, and of Services of each kind. One alone may be dead, or closed by a network policy.


class LostPath(Struct, frozen=True):
    """Every try was lost, for one family and for local or for remote endpoints."""

    links: tuple[str, ...]
    services: tuple[str, ...]  # As "10.96.0.20:80/tcp".
    family: int
    local: bool  # Their endpoints are on this node.


def choose(frontends: Iterable[Frontend], entrances: Collection[Entrance]) -> dict[Path, bool]:
    """The paths to try, and whether each stays on this node: a firewall may treat the two kinds apart."""
    vips: dict[tuple[int, bool], list[Vip]] = {}
    for frontend in frontends:
        vip, action = frontend.vip, frontend.action
        is_sample = frontend.is_cluster_ip and vip.protocol == "tcp" and vip.port != DNS_PORT
        if is_sample and isinstance(action, Balance):
            vips.setdefault((vip.family, all(each.local for each in action.targets)), []).append(vip)
    ours = [each for each in entrances if each.in_pod_range] or list(entrances)
    return {
        (entrance, vip): local
        for (family, local), kind in vips.items()
        for entrance in [each for each in ours if each.family == family][:_SAMPLES]
        for vip in kind[:_SAMPLES]
    }


def lost(chosen: Mapping[Path, bool], seen: Mapping[Path, object]) -> tuple[LostPath, ...]:
    kinds: dict[tuple[int, bool], list[Path]] = {}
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
