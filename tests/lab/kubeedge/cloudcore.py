"""A stand-in for cloudcore, for one node, in front of a real API server.

Paths in comments are under cloud/pkg in kubeedge/kubeedge. test_platform.py holds it to the real one.
"""

import copy
import json
import random
import re
import socket
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPException

from edgeproxy.cluster import names
from tests.lab.control_plane import ApiError
from tests.lab.kubeedge.cloud import CLOUDCORE, SYNCS

PATHS = {plural: f"/api/v1/{plural}" for plural in ("namespaces", "nodes", "services", "endpoints")}
PATHS["endpointslices"] = "/apis/discovery.k8s.io/v1/endpointslices"
SYNC_SECONDS = 1  # The real one takes 5.
RELAY_SECONDS = 1  # How long MetaServer waits for a reply. The real one waits 10.
RECONNECT_SECONDS = 2  # Twice edgecore's heartbeat, as the lab sets it.


class UnreachableError(Exception):
    pass


def key_of(content):
    return content["metadata"].get("namespace", ""), content["metadata"]["name"]


def version_of(content):
    return int(content["metadata"]["resourceVersion"])


def matches(query, content):
    """Label selectors, and field selectors on the name and the namespace."""
    fields = dict(zip(("metadata.namespace", "metadata.name"), key_of(content), strict=True))
    labels = content["metadata"].get("labels") or {}
    for selector, values in (
        (query.get("fieldSelector", ""), fields),
        (query.get("labelSelector", ""), labels),
    ):
        for term in filter(None, re.split(r",(?![^(]*\))", selector)):
            absent, key, operator, wanted = re.fullmatch(
                r"(!?)([\w./-]+) ?(!=|=|notin|in|) ?\(?(.*?)\)?", term
            ).groups()
            found = values.get(key) in wanted.split(",") if operator else key in values
            if found == bool(absent or operator in ("!=", "notin")):
                return False
    return True


class CloudCore:
    def __init__(self, api, node_name, as_node, deliver):
        """`deliver` takes (plural, event type, object) to the edge."""
        self.api, self._node_name, self._as_node, self._deliver = api, node_name, as_node, deliver
        self.requests, self.uplink_bytes, self.sessions_closed = [], 0, 0
        self.crashed = self.is_cut = False
        self.largest_reply = float("inf")
        self.listeners = {}  # Each is (plural, query).
        self.records = {}  # By UID: (plural, key, the version that the edge has acknowledged).
        self._objects = {plural: {} for plural in PATHS}
        self._watched = {"nodes", "services"}
        self._without_kind, self._dropped = set(), set()  # UIDs whose first push will be, or was, unreadable.
        self._queue = {}  # By UID.
        self._lock, self._one_request = threading.RLock(), threading.Lock()
        self._queued, self._closed = threading.Condition(self._lock), threading.Event()
        self._offline_until = self._next_message = 0.0
        self._random, self._sockets = random.Random(0), []
        self._connection = api.connect()
        for plural in PATHS:
            self._start_informer(plural)
        self._threads = [
            threading.Thread(target=self._until_closed, args=(job,), daemon=True)
            for job in (self._send_pushes, self._sync)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def online(self):
        return not (self.crashed or self.is_cut) and time.monotonic() > self._offline_until

    def relay(self, verb, plural, name, path, body=None):
        """dynamiccontroller/application/application.go. Returns the status and the content."""
        self._accept(verb, plural, name)
        headers = {"Authorization": f"Bearer {self.api.cloudcore_token}", "Content-Type": "application/json"}
        if self._as_node:
            headers |= {
                "Impersonate-User": f"system:node:{self._node_name}",
                "Impersonate-Group": "system:nodes",
            }
        if verb == "patch":
            headers["Content-Type"] = "application/merge-patch+json"
        with self._one_request:
            method = {"create": "POST", "patch": "PATCH"}.get(verb, "GET")
            self._connection.request(method, path, body, headers)
            reply = self._connection.getresponse()
            content = json.loads(reply.read())
        if reply.status == 200 and verb == "list":
            _filter_list(content, plural, self)
        elif reply.status == 200 and verb == "get":
            content = self._filtered(plural, content)
        self.uplink_bytes += len(json.dumps(content))
        if too_large := len(json.dumps(content)) * 4 / 3 > self.largest_reply:  # It travels in base64.
            time.sleep(RELAY_SECONDS)
        if self.crashed or too_large:
            raise UnreachableError
        return reply.status, content

    def add_listener(self, identity, plural, query):
        self._accept("watch", plural, "")
        group = "discovery.k8s.io" * (plural == "endpointslices")
        node = f"system:node:{self._node_name}"
        if plural not in PATHS or (
            self._as_node and not self.api.allows(node, "watch", group, plural, ["system:nodes"])
        ):
            return
        if not self.api.allows(CLOUDCORE, "list", group, plural):
            self.crashed = True  # It waits for ever on an informer that cannot sync, and serves no node.
            return
        with self._lock:
            if plural not in self._watched:
                # The first listener of a kind races with the code that sets each object's `kind`.
                self._watched.add(plural)
                uids = [each["metadata"]["uid"] for each in self._objects[plural].values()]
                self._without_kind |= set(uids[1::2])
            for content in list(self._objects[plural].values()):
                if matches(query, content):
                    self._enqueue(plural, "ADDED", self._filtered(plural, content))
            self.listeners[identity] = plural, query

    def close(self):
        self._closed.set()
        with self._lock:
            self._queued.notify_all()
        for each in self._sockets:
            with suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)
        with self._one_request:
            self._connection.close()
        for thread in self._threads:  # A late sync record would cut off the next test's node.
            thread.join(10)

    def filter_by_group(self, plural, content):
        """dynamiccontroller/filter/endpointresource. For slices it is always on here."""
        meta = content["metadata"]
        name = meta["name"] if plural == "endpoints" else (meta.get("labels") or {}).get(names.SERVICE_NAME)
        service = self._objects["services"].get((meta.get("namespace"), name), {"metadata": {}})
        if (service["metadata"].get("annotations") or {}).get(names.KUBEEDGE_TOPOLOGY) != "range-nodegroup":
            return
        if plural == "endpointslices":
            self.crashed |= any("nodeName" not in each for each in content.get("endpoints") or ())
        fields = [(content, "endpoints")] if plural == "endpointslices" else []
        fields += [
            (each, field)
            for each in content.get("subsets", ())
            for field in ("addresses", "notReadyAddresses")
        ]
        for owner, field in fields:
            owner[field] = [
                each for each in owner.get(field) or () if self._is_in_group(each.get("nodeName"))
            ] or None

    def reverses_filters(self):
        """They are kept in a Go map of two entries, which is walked backwards one time in eight."""
        return self._random.random() < 1 / 8

    def _is_in_group(self, name):
        nodes = [self._objects["nodes"].get(("", each)) for each in (name, self._node_name)]
        groups = {
            (node["metadata"].get("labels") or {}).get(names.KUBEEDGE_GROUP, "") for node in nodes if node
        }
        return name == self._node_name or (all(nodes) and len(groups) == 1)

    def _filtered(self, plural, content):
        content = copy.deepcopy(content)
        if plural in ("endpointslices", "endpoints"):
            self.filter_by_group(plural, content)
        if plural == "endpointslices" and key_of(content) == ("default", "kubernetes"):
            _point_at_loopback(content)
        return content

    def _accept(self, verb, plural, name):
        self._throttle()
        if not self.online:
            raise UnreachableError
        self.requests.append((verb, plural, name))

    def _throttle(self):
        """edgecore sends 30 messages a second, with a burst of 60. Acknowledgements count."""
        with self._lock:
            self._next_message = max(self._next_message, time.monotonic() - 2) + 1 / 30
            wait = self._next_message - time.monotonic()
        time.sleep(max(0, wait))

    def _start_informer(self, plural):
        connection = self.api.connect()
        self._sockets.append(connection.sock)
        listed = self.api.request("GET", PATHS[plural], over=connection)
        kind = {"apiVersion": listed["apiVersion"], "kind": listed["kind"].removesuffix("List")}
        self._objects[plural] = {key_of(each): each | kind for each in listed["items"]}
        target = f"{PATHS[plural]}?watch=1&resourceVersion={version_of(listed)}"
        connection.request("GET", target, headers={"Authorization": f"Bearer {self.api.token}"})
        connection.sock.settimeout(None)

        def follow():
            with closing(connection), connection.getresponse() as reply:
                for event in map(json.loads, reply):
                    self._changed(plural, event["type"], event["object"])

        threading.Thread(target=self._until_closed, args=(follow,), daemon=True).start()

    def _until_closed(self, job):
        try:
            job()
        except (OSError, ValueError, HTTPException, ApiError):
            if not self._closed.is_set():
                raise

    def _changed(self, plural, kind, content):
        """A Node that leaves a selector causes no message: application/listener.go."""
        with self._lock:
            self._objects[plural][key_of(content)] = content
            if kind == "DELETED":
                del self._objects[plural][key_of(content)]
            if any(
                each == plural and matches(query, content) for each, query in list(self.listeners.values())
            ):
                self._enqueue(plural, kind, self._filtered(plural, content))

    def _enqueue(self, plural, kind, content):
        """cloudhub/dispatcher/message_dispatcher.go: a version is sent once, and offline it is lost."""
        uid = content["metadata"]["uid"]
        record = self.records.setdefault(uid, (plural, key_of(content), 0))
        newest = version_of(self._queue[uid][2]) if uid in self._queue else record[2]
        if self.online and (kind == "DELETED" or version_of(content) > newest):
            self._queue[uid] = plural, kind, content
            self._queued.notify()

    def _send_pushes(self):
        while not self._closed.is_set():
            with self._lock:
                self._queued.wait_for(lambda: self._queue or self._closed.is_set())
            self._throttle()
            with self._lock:
                if not (self.online and self._queue) or self._closed.is_set():
                    self._queue.clear()
                    continue
                uid = next(iter(self._queue))
                plural, kind, content = self._queue.pop(uid)
            if uid in self._without_kind - self._dropped:
                self._dropped.add(uid)  # The edge acknowledges it all the same.
            else:
                self._deliver(plural, kind, content)
            self.uplink_bytes += len(json.dumps(content))
            self.records[uid] = plural, key_of(content), version_of(content)
            if kind == "DELETED":
                del self.records[uid]
            if plural == "nodes":
                self._publish_record(kind, content)

    def _publish_record(self, kind, node):
        """Only the records of Nodes are kept in the API, where an operator must be able to remove them."""
        name = f"{self._node_name}.{node['metadata']['uid']}"
        record = {
            "apiVersion": SYNCS.removeprefix("/apis/"),
            "kind": "ClusterObjectSync",
            "metadata": {"name": name},
        }
        record["spec"] = {
            "objectAPIVersion": "v1",
            "objectKind": "Node",
            "objectName": node["metadata"]["name"],
        }
        with closing(self.api.connect()) as fresh, suppress(ApiError):
            if kind == "DELETED":
                self.api.request("DELETE", f"{SYNCS}/clusterobjectsyncs/{name}", over=fresh)
            else:
                self.api.request("POST", f"{SYNCS}/clusterobjectsyncs", record, over=fresh)

    def _sync(self):
        """synccontroller resends what is behind, unfiltered. The edge cannot read its deletes."""
        with closing(self.api.connect()) as connection:
            while not self._closed.wait(SYNC_SECONDS):
                published = self.api.request("GET", f"{SYNCS}/clusterobjectsyncs", over=connection)["items"]
                with self._lock:
                    uids = {each["metadata"]["uid"] for each in self._objects["nodes"].values()}
                    orphans = [each for each in published if key_of(each)[1].rpartition(".")[2] not in uids]
                    if orphans and self.online and not self._queue:  # cloudhub/common/model: IsNodeStopped
                        self.sessions_closed += 1
                        self._offline_until = time.monotonic() + RECONNECT_SECONDS
                    for uid, (plural, key, _) in list(self.records.items()):
                        content = self._objects[plural].get(key)
                        if content and content["metadata"]["uid"] == uid and uid not in self._without_kind:
                            self._enqueue(plural, "MODIFIED", content)


def _filter_list(listed, plural, cloudcore):
    steps = [lambda item: cloudcore.filter_by_group(plural, item)] if plural.startswith("endpoint") else []
    steps += [_point_at_loopback] * (plural == "endpointslices")
    for step in reversed(steps) if cloudcore.reverses_filters() else steps:
        for item in listed["items"]:
            step(item)


def _point_at_loopback(content):
    """dynamiccontroller/filter/defaultmaster"""
    if content.get("endpoints"):
        content["endpoints"] = [content["endpoints"][0] | {"addresses": ["127.0.0.1"]}]
        for port in content.get("ports") or ():
            port["port"] = 10550 if port.get("name") == "https" else port.get("port")
