"""Follows the Nodes of this one's group as the rows that `kubectl get nodes -o wide` prints.

Each status report of a watched Node is an event, and even its metadata is kilobytes of managedFields. A
bare row is about 400 bytes. It shows that a Node has come or gone, and its address; the Node itself is
fetched only when that is news.
"""

from typing import Any

import msgspec
from msgspec import Struct, structs

from edgeproxy.cluster.records import Node, family_of
from edgeproxy.sources.addresses import canonical_address
from edgeproxy.sources.api.framing import Event
from edgeproxy.sources.api.listing import Listing
from edgeproxy.sources.api.query import JSON, query_by_key
from edgeproxy.sources.api.reflector import Reflector
from edgeproxy.sources.decode import NODES, UNREADABLE, Item, identity_of

ROW_FORMAT = f"{JSON};as=Table;g=meta.k8s.io;v=v1,{JSON}", {"includeObject": "None"}


class _Row(Struct):
    cells: list[Any]


class _Table(Struct):
    rows: tuple[_Row]


def cells_of(event: Event) -> list[Any]:
    """Empty if the server makes no tables, and has sent the Node."""
    try:
        return msgspec.json.decode(event.object, type=_Table).rows[0].cells
    except UNREADABLE:
        return []


class NodeRowReflector(Reflector):
    def watch_format(self) -> tuple[str, dict[str, str]]:
        return ROW_FORMAT

    async def item_of(self, event: Event) -> Item:
        if not (cells := cells_of(event)):
            return await super().item_of(event)
        key = "", str(cells[0])
        unchanged = Item(key, "", identity_of(event.object).resource_version or "", None)
        held = next(iter(self.sink.records_of(key)), None)
        if event.type == "DELETED" or (isinstance(held, Node) and _is_shown_by(held, cells)):
            return unchanged
        listing = Listing(self.link.client, query_by_key(NODES, key), self.sink.slim)
        await listing.read()
        return structs.replace(listing.items.get(key, unchanged), version=unchanged.version)


def _is_shown_by(node: Node, cells: list[Any]) -> bool:
    """A row has only the first address. That is enough if it is the one that peers use, IPv4 before IPv6."""
    if not node.addresses:
        return not any(canonical_address(str(cell)) for cell in cells)
    return min(node.addresses, key=family_of) == node.addresses[0] in cells
