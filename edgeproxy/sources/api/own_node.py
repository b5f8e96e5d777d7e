"""Follows this Node without its status reports, which are most of what a quiet uplink would carry.

Theory of operation. The Node is listed whole, and then watched as a table row (see `node_rows.py`), with a
selector that has the present value of every label that the agent reads. It is listed again when:

    it leaves the selector      One of those labels has changed, or the Node is gone.
    its addresses change        A row shows two. Any other is checked against this machine's own.
    the watch ends              That bounds the age of all else, such as other labels.

A Node of which more could change unseen is watched whole. `nodes.py` decides that too, for taints and keys.
"""

import socket
from contextlib import suppress
from typing import Any

from msgspec import structs

from edgeproxy.cluster.records import Node, family_of, socket_family
from edgeproxy.scope.tiers import LABEL_KEY
from edgeproxy.sources.addresses import canonical_address
from edgeproxy.sources.api.framing import Event
from edgeproxy.sources.api.node_rows import ROW_FORMAT, cells_of
from edgeproxy.sources.api.query import Query
from edgeproxy.sources.api.reflector import Link, Reflector, Sink
from edgeproxy.sources.decode import Item, identity_of

_MAX_LABELS = 50  # Keeps a URL short.


class _ChangedError(Exception):
    pass


class OwnRowReflector(Reflector):
    def __init__(self, link: Link, query: Query, sink: Sink, name: str) -> None:
        super().__init__(link, query, sink)
        self._key, self._labels = ("", name), sorted(filter(LABEL_KEY.fullmatch, query.pinned_labels or ()))
        self._node: Node | None = None  # Set while it is watched as a row.

    async def watch(self) -> None:
        node = next(iter(self.sink.records_of(self._key)), None)
        if not (isinstance(node, Node) and _suits_rows(node) and len(self._labels) <= _MAX_LABELS):
            return await super().watch()
        terms = (f"{key}={node.labels[key]}" if key in node.labels else f"!{key}" for key in self._labels)
        self._node, self.query = node, structs.replace(self.wanted, labels=",".join(terms))
        try:
            with suppress(_ChangedError):
                await super().watch()
        finally:
            self._node, self.query = None, self.wanted
        self.version = ""
        return None

    def watch_seconds(self) -> tuple[int, int]:
        return super().watch_seconds() if self._node else self.timings.watch

    def watch_format(self) -> tuple[str, dict[str, str]]:
        # A bookmark is as large as a row, and a list follows this watch anyway.
        without_bookmarks = ROW_FORMAT[0], ROW_FORMAT[1] | {"allowWatchBookmarks": "false"}
        return without_bookmarks if self._node else super().watch_format()

    async def item_of(self, event: Event) -> Item:
        cells = cells_of(event) if self._node else None
        if self._node and (event.type == "DELETED" or (cells and not _has_addresses(self._node, cells))):
            raise _ChangedError
        if cells:
            return Item(self._key, "", identity_of(event.object).resource_version or "", None)
        return await super().item_of(event)


def _suits_rows(node: Node) -> bool:
    """No row shows a pod CIDR, but that is set only once. Nor would an ExternalIP behind NAT be ours."""
    return bool(node.pod_cidrs and node.addresses) and all(map(_is_ours, node.addresses))


def _has_addresses(node: Node, cells: list[Any]) -> bool:
    shown = [each for each in (canonical_address(str(cell)) for cell in cells[1:]) if each]
    hidden = set(node.addresses).difference(shown)
    return (
        shown[:1] == [node.addresses[0]] and set(shown) <= set(node.addresses) and all(map(_is_ours, hidden))
    )


def _is_ours(address: str) -> bool:
    """The kernel would send to an address of its own from that same address. Nothing is sent."""
    try:
        with socket.socket(socket_family(family_of(address)), socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return canonical_address(probe.getsockname()[0]) == address
    except OSError:
        return False
