"""What a Node says of its key. No I/O.

    annotation  edgeproxy.io/wireguard               NUMBER KEY, then FIRST_KEY if the key has changed
    label       edgeproxy.io/wireguard-number        NUMBER again, because only a label can be selected by
    annotation  edgeproxy.io/wireguard-accepted-key  KEY, set by an administrator

The chart's admission policy holds the first annotation's last word fixed. So even a peer that has never
seen this Node can tell that its key has changed.
"""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from edgeproxy.cluster import names
from edgeproxy.cluster.records import Node
from edgeproxy.site.wireguard.identity import Identity, is_key, numbers_for


class Publication(Struct, frozen=True, gc=False):
    number: int
    key: str
    first_key: str

    @property
    def text(self) -> str:
        return f"{self.number} {self.key}" + (f" {self.first_key}" if self.first_key != self.key else "")


def publication_of(node: Node) -> Publication | None:
    """Raises ValueError. Its message quotes nothing, in case someone has pasted a private key."""
    words = node.wireguard.split()
    if not words:
        return None
    if len(words) not in (2, 3) or not all(map(is_key, words[1:])):
        raise ValueError("is not a number and a public key")
    if words[0] not in map(str, numbers_for(node.name)):
        raise ValueError("has a number that does not go with the Node's name")
    return Publication(int(words[0]), words[1], words[-1])


def shown_by(node: Node | None) -> Publication | None:
    """None also if it cannot be read."""
    try:
        return publication_of(node) if node else None
    except ValueError:
        return None


def number_for(own: Node, others: Iterable[Node]) -> int:
    """A newcomer takes a free number. If two took one at once, the name that sorts first keeps it."""
    choices = numbers_for(own.name)
    starts = tuple(map(str, choices))  # A rendezvous has thousands of Nodes, and need not parse each.
    rivals = (node for node in others if node.wireguard.lstrip().startswith(starts) and node.name != own.name)
    held = [(shown.number, node.name) for node in rivals if (shown := shown_by(node))]
    if (ours := shown_by(own)) and not any(each == ours.number and name < own.name for each, name in held):
        return ours.number
    taken = {number for number, _ in held}
    return next((number for number in choices if number not in taken), choices[0])


def publication_for(own: Identity, node: Node | None) -> Publication:
    """What this node should publish, given what its Node says now."""
    last_words = node.wireguard.split()[-1:] if node else []
    return Publication(own.number, own.public_key, next(filter(is_key, last_words), own.public_key))


def metadata_for(publication: Publication) -> dict[str, Any]:
    return {
        "annotations": {names.WIREGUARD: publication.text},
        "labels": {names.WIREGUARD_NUMBER: str(publication.number)},
    }


def is_published(publication: Publication, node: Node) -> bool:
    labelled = node.labels.get(names.WIREGUARD_NUMBER) == str(publication.number)
    return labelled and node.wireguard.split() == publication.text.split()
