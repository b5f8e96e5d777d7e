"""What the agent hands to its parts."""

import time

from edgeproxy.cluster.store import Store, StoreReader
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.sockets import Sockets
from edgeproxy.scope.findings import FindingsReader, Publisher
from edgeproxy.scope.view import View, ViewReader


class Context:
    """A part can read and observe the state through this, but not change it."""

    config: Config
    store: StoreReader
    findings: FindingsReader
    view: ViewReader
    problems: Problems
    sockets: Sockets


class State(Context):
    """The same, writable. Only its owner and the sources, which fill the store, get it."""

    store: Store
    findings: Publisher
    view: View

    def __init__(self, config: Config) -> None:
        self.config = config
        self.store = Store(config.node_name)
        self.findings = Publisher(time.monotonic)
        self.view = View(self.store, config.policy, self.findings)
        self.problems = Problems()
        self.sockets = Sockets()
