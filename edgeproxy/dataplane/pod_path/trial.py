"""What the agent finds when the doctor asks it to try pods' paths."""

from msgspec import Struct

from edgeproxy.dataplane.pod_path.samples import LostPath


class BlockedDns(Struct, frozen=True):
    link: str
    address: str
    protocol: str
    port: int  # As the node's firewall sees it.


class Trial(Struct, frozen=True):
    blocked_dns: tuple[BlockedDns, ...] = ()
    lost_services: tuple[LostPath, ...] = ()
    pod_cidrs: tuple[str, ...] = ()
    failure: str = ""  # Why nothing could be tried.
