"""A stand-in for edgecore's MetaServer, with one for cloudcore behind it.

Paths in comments are under edge/pkg/metamanager/metaserver in kubeedge/kubeedge.
"""

import ssl
import threading
from contextlib import suppress

from tests.lab.kubeedge.cloud import CLOUDCORE
from tests.lab.kubeedge.cloudcore import (
    RELAY_SECONDS,
    CloudCore,
    UnreachableError,
    key_of,
    matches,
    version_of,
)
from tests.lab.sources.relay import Relay

_AGENT = "system:serviceaccount:kube-system:edgeproxy"


class StandIn:
    """`as_node` is cloudHub.authorization, and `checks_tokens` is the feature gate requireAuthorization."""

    relay_seconds = RELAY_SECONDS

    def __init__(self, api, node, as_node=False, checks_tokens=False):
        self.api, self.node = api, node
        self._checks_tokens = checks_tokens
        self._rows, self._revision, self._watches = {}, 0, {}
        self._lock = threading.Lock()
        self._cloudcore = CloudCore(api, node.name, as_node, self.store)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(api.ca_file, api.folder / "tls.key")
        self._relay = Relay(api, node, 10550, tls if checks_tokens else None)
        self._relay.rule, self.url = self._serve, self._relay.url

    @property
    def crashed(self):
        """Whether cloudcore has ended, or hangs."""
        return self._cloudcore.crashed

    @property
    def sessions_closed(self):
        """How often cloudcore has dropped this node's connection as that of a deleted Node."""
        return self._cloudcore.sessions_closed

    @property
    def requests(self):
        """(verb, plural, name) of each request that has reached cloudcore."""
        return list(self._cloudcore.requests)

    @property
    def uplink_bytes(self):
        return self._cloudcore.uplink_bytes

    def has_pushed(self, manifest):
        """Whether the edge has acknowledged this version of an object in the Namespace `default`."""
        return self._cloudcore.records.get(manifest["metadata"]["uid"], [0])[-1] == version_of(manifest)

    def withhold(self, manifest):
        """Make cloudcore believe that the edge has every later version of this object."""
        records, uid = self._cloudcore.records, manifest["metadata"]["uid"]
        records[uid] = (*records[uid][:2], 2**62)

    def limit_replies(self, size):
        """Make the uplink so thin that only this many bytes cross it before MetaServer gives up."""
        self._cloudcore.largest_reply = size

    def cut(self):
        self._cloudcore.is_cut = True

    def restore(self):
        self._cloudcore.is_cut = False

    def close(self):
        self._relay.close()
        self._cloudcore.close()

    def store(self, plural, kind, content):
        """kubernetes/storage/sqlite/imitator: a watch hears only what is newer than the rows at its start."""
        with self._lock:
            old = self._rows.get(plural, {}).get(key_of(content))
            self._put_row(plural, content)
            if kind == "DELETED":
                del self._rows[plural][key_of(content)]
            for request, revision in self._watches.items():
                if request.plural == plural and version_of(content) > revision + 1:
                    with suppress(OSError):
                        if matches(request.query, content):
                            request.send_event(kind, content)
                        elif old and matches(request.query, old):
                            request.send_event("DELETED", content)

    def _put_row(self, plural, content):
        self._rows.setdefault(plural, {})[key_of(content)] = content
        self._revision = max(self._revision, version_of(content))

    def _serve(self, request):
        parts = request.collection.split("/")
        is_get = len(parts) > 4 and parts[-4] == "namespaces"
        plural = parts[-2] if is_get else parts[-1]
        verb = "create" if request.body else "get" if is_get else "watch" if request.is_watch else "list"
        if request.command == "PATCH":
            verb, plural = "patch", f"{parts[3]}/{parts[5]}"
        if self._checks_tokens and (status := self._refusal(request, verb, parts, plural)):
            request.fail(status, message=f'User "{_AGENT}" cannot {verb} resource "{plural}"')
        elif verb == "watch":
            self._watch(request)
        else:
            self._relay_or_fall_back(request, verb, plural, (parts[-3], parts[-1]) if is_get else ("", ""))

    def _refusal(self, request, verb, parts, plural):
        """server.go. cloudcore sends the node the account and its roles only if it may get them."""
        if not (
            request.headers["Authorization"] and self.api.allows(CLOUDCORE, "get", "", "serviceaccounts")
        ):
            return 401
        return None if self.api.allows(_AGENT, verb, parts[2] * (parts[1] == "apis"), plural) else 403

    def _relay_or_fall_back(self, request, verb, plural, key):
        """kubernetes/storage/storage.go: only a write's failure is passed back."""
        try:
            status, content = self._cloudcore.relay(verb, plural, key[1], request.path, request.body)
        except UnreachableError:
            status, content = 500, {"message": "connection lost between EdgeCore and CloudCore"}
        with self._lock:
            rows = self._rows.get(plural, {})
            if status == 200 and verb == "get":
                self._put_row(plural, content)
            elif status != 200 and verb == "get":
                status, content = (200, rows[key]) if key in rows else (404, {"message": "not found"})
            elif (
                status != 200 and verb == "list"
            ):  # `limit` is ignored, and without rows there is no metadata.
                status, content = (
                    200,
                    {"items": [each for each in rows.values() if matches(request.query, each)]},
                )
                if rows:
                    link = f"/core/v1/{plural}/null/null"
                    content["metadata"] = {"resourceVersion": str(self._revision), "selfLink": link}
        request.reply(content, status)

    def _watch(self, request):
        """kubernetes/storage/sqlite/watcher.go: the version is ignored, and all rows are replayed."""
        with suppress(UnreachableError):
            self._cloudcore.add_listener(request, request.plural, request.query)
        try:
            with self._lock:
                request.start()
                for row in self._rows.get(request.plural, {}).values():
                    if matches(request.query, row):
                        request.send_event("ADDED", row)
                self._watches[request] = self._revision
            request.wait_for_hang_up(int(request.query["timeoutSeconds"]))
        finally:
            with self._lock:
                self._watches.pop(request, None)
            self._cloudcore.listeners.pop(request, None)
        request.send(b"")
