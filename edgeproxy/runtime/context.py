"""What the agent hands to each of its parts."""

from edgeproxy.cluster.store import Store
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.problems import Problems
from edgeproxy.runtime.sockets import Sockets
from edgeproxy.scope.view import View


class Context:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.store = Store(config.node_name)
        self.view = View(self.store, config.policy)
        self.problems = Problems()
        self.sockets = Sockets()
