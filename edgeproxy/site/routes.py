"""How a probe reaches a node or a pod. The probes need to know no more than this of any kind of path."""

from typing import NamedTuple, Protocol

from edgeproxy.site.ip import MAX_TTL, Sender


class Route(NamedTuple):
    address: str  # Where to send.
    source: str = ""  # The local address to send from, or "" for the kernel's choice.
    mark: int = 0  # The packet mark that selects the path, or 0 for ordinary routing.


class Way(NamedTuple):
    """How datagrams pass between this node and a member."""

    address: str
    source: str
    routers: int = 0  # In between.

    def is_direct(self, sender: Sender) -> bool:
        """Whether the member itself sent it. What comes from its pods has been forwarded once more."""
        return sender.ttl >= MAX_TTL - self.routers


class Routes(Protocol):
    """None stands for a path that this node has not built yet."""

    marks_in_use: frozenset[int]

    def to_member(self, node: str) -> Route | None:
        """To the node itself, inside the tunnel."""

    def to_pod(self, node: str, address: str) -> Route | None:
        """The way that a new flow would take."""
