"""KubeEdge's MetaServer and OpenYurt's YurtHub, in front of a real API server.

Each behaviour was checked against the file named beside it, in kubeedge/kubeedge at 16cd8548e and
openyurtio/openyurt at fbefb6ba.
"""

import copy
import threading
import time

from edgeproxy.lab.control_plane import ApiError
from tests.lab.sources.relay import Relay


class MetaServer(Relay):
    """Nothing reaches its rows unless the test pushes it, which is how events get lost, late or stale."""

    def __init__(self, api, netns=None, port=0):
        self.online = True
        self.forbidden = set()  # Plurals that cloudcore may not list.
        self.damages_slices = False
        self.stall_seconds = 0
        self.rows = {}  # plural: {name: object}
        self.fatal_watches = []
        self.accepted = set()
        self._lock = threading.Lock()
        super().__init__(api, netns, port)

    def push(self, plural, content, kind="MODIFIED"):
        rows = self.rows.setdefault(plural, {})
        if kind == "DELETED":
            rows.pop(content["metadata"]["name"], None)
        else:
            rows[content["metadata"]["name"]] = content
        with self._lock:
            for request in list(self.open):
                if request.plural == plural and getattr(request, "replayed", False):
                    request.send_event(kind, content)

    def end_watches(self):
        """As `timeoutSeconds` does."""
        for request in list(self.open):
            request.ended.set()

    def serve(self, request):
        self.accepted.add(request.headers["Accept"])
        if request.is_watch:
            self._watch(request)
        elif "/namespaces/" in request.collection:
            self._get(request)
        elif self.online and request.plural not in self.forbidden:  # metaserver/kubernetes/storage/storage.go
            request.reply(self._damaged(request.fetch()))
        else:
            time.sleep(self.stall_seconds)
            request.reply(self._local_list(request.plural))

    def _get(self, request):
        try:
            request.reply(request.fetch())
        except ApiError:
            request.fail(404)

    def _damaged(self, listed):
        """dynamiccontroller/filter/defaultmaster/defaultmaster.go"""
        for item in listed["items"]:
            if item.get("endpoints") and (self.damages_slices or item["metadata"]["name"] == "kubernetes"):
                item["endpoints"] = [item["endpoints"][0] | {"addresses": ["127.0.0.1"]}]
        return listed

    def _local_list(self, plural):
        """storage/sqlite/store.go: `limit` is ignored, and without rows there is no metadata."""
        listed = {"apiVersion": "v1", "kind": f"{plural.title()[:-1]}List", "items": []}
        if rows := list(self.rows.get(plural, {}).values()):
            stored = (each for table in self.rows.values() for each in table.values())
            version = max(int(each["metadata"]["resourceVersion"]) for each in stored)
            metadata = {"resourceVersion": str(version), "selfLink": f"/core/v1/{plural}/null/null"}
            listed |= {"items": copy.deepcopy(rows), "metadata": metadata}
        return listed

    def _watch(self, request):
        """storage/sqlite/watcher.go: the version is ignored, all rows are replayed, and no bookmark comes."""
        if request.plural in self.forbidden:  # dynamiccontroller/application/eventhandler.go
            self.fatal_watches.append(request.path)
        with self._lock:
            request.start()
            for row in list(self.rows.get(request.plural, {}).values()):
                request.send_event("ADDED", row)
            request.replayed = True
        request.ended.wait(int(request.query["timeoutSeconds"]))
        request.replayed = False
        request.send(b"")


class YurtHub(Relay):
    """pkg/yurthub/proxy/proxy.go and local/local.go. `stale` holds the lists that it serves offline."""

    def __init__(self, api, netns=None, port=0):
        self.online = True
        self.stale = {}
        self.user_agents = set()
        super().__init__(api, netns, port)

    def go_offline(self):
        self.online = False
        self.mute()

    def serve(self, request):
        self.user_agents.add(request.headers["User-Agent"].partition("/")[0])
        if self.online:
            request.forward()
        elif request.is_watch:
            request.start()
            while not (self.online or request.ended.wait(0.05)):
                pass
            request.send(b"")
        elif request.plural in self.stale:
            request.reply(self.stale[request.plural])
        else:
            request.fail(400)  # "can not cache for ..."
