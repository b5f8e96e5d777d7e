"""Nodes that a part looks up by label. They stay out of the store, and so out of the view and the cache."""

from collections.abc import Callable, Iterable, Mapping

from edgeproxy.cluster.records import Key, Node


class NodeLookup:
    """The part calls `ask` and `answer`. The source fills in the rest, and then calls `on_answer`."""

    def __init__(self) -> None:
        self.selectors: frozenset[str] = frozenset()
        self.answers: dict[str, Mapping[Key, Node]] = {}  # By selector, once it has been listed.
        self.everything: Mapping[Key, Node] | None = None  # From a source that has every Node anyway.
        self.on_ask: Callable[[], None] = lambda: None
        self.on_answer: Callable[[], None] = lambda: None

    def ask(self, selectors: Iterable[str]) -> None:
        if (asked := frozenset(selectors)) != self.selectors:
            self.selectors = asked
            self.on_ask()

    def answer(self, selector: str) -> Mapping[Key, Node] | None:
        """All the other Nodes that match, and perhaps more. None until the cluster itself has answered."""
        return self.answers.get(selector, self.everything)
