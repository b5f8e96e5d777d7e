"""Real etcd and kube-apiserver in a namespace of their own. The programs must be on PATH."""

import http.client
import json
import secrets
import shutil
import socket
import ssl
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from edgeproxy.lab.netns import Netns, Process
from edgeproxy.lab.network import CLOUD_ADDRESS, CLUSTER_CIDRS, Node
from edgeproxy.lab.objects import Manifest
from edgeproxy.lab.waiting import wait_for

API_PORT = 6443
API_URL = f"https://{CLOUD_ADDRESS}:{API_PORT}"
SERVICE_CIDRS = ("10.96.0.0/12", "fd96::/108")

_IDLE_SECONDS = 60  # The server closes a connection that has been idle for 90.
_CLUSTER_SCOPED = {"Node", "Namespace", "NodeGroup", "CustomResourceDefinition", "PriorityClass"}
_BUILT_IN_NAMESPACES = {"default", "kube-system", "kube-public", "kube-node-lease"}


class ApiError(RuntimeError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class ControlPlane:
    """Pass `netns` to a Lab as its cloud. One control plane can serve one Lab after another."""

    # These wait for a controller manager and for kubelets, which most labs do without.
    disabled_admission = "ServiceAccount,TaintNodesByCondition"

    def __init__(self, *apiserver_flags: str, users: Iterable[tuple[str, str]] = ()) -> None:
        """`users` are names, each with its group. They get `tokens`."""
        self.folder = Path(tempfile.mkdtemp(prefix="control-", dir="/run"))
        self.netns = Netns("cloud", self.folder)
        self.token = secrets.token_hex(16)  # An administrator's.
        self.token_file = self.folder / "token"
        self.ca_file = self.folder / "tls.crt"
        self.kubeconfig = self.write_kubeconfig("admin", self.token)
        self._apiserver_flags = apiserver_flags
        self._connection: http.client.HTTPSConnection | None = None
        self._last_used = 0.0
        self.token_file.write_text(self.token)
        groups = {"admin": "system:masters", **dict(users)}
        self.tokens = {user: secrets.token_hex(16) for user in groups} | {"admin": self.token}
        (self.folder / "tokens.csv").write_text(
            "".join(f"{self.tokens[user]},{user},{user},{group}\n" for user, group in groups.items())
        )
        self.netns.ip(f"address add {CLOUD_ADDRESS}/32 dev lo")
        self.netns.run(
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
            *("-subj", "/CN=lab", "-addext", f"subjectAltName=IP:{CLOUD_ADDRESS},IP:10.96.0.1,IP:127.0.0.1"),
            *("-keyout", self.folder / "tls.key", "-out", self.ca_file),
        )
        self.etcd = self.start_etcd()
        self.apiserver = self.start_apiserver()
        wait_for(lambda: self.find("/api/v1/namespaces/default/services/kubernetes"), "default/kubernetes")

    @property
    def agent_flags(self) -> tuple[str | Path, ...]:
        return "--api-server", API_URL, "--token-file", self.token_file, "--ca-file", self.ca_file

    def start_etcd(self) -> Process:
        flags = ("--data-dir", self.folder / "etcd", "--unsafe-no-fsync", "--log-level", "error")
        self.etcd = self.netns.start("etcd", "etcd", *flags)
        return self.etcd

    def start_apiserver(self) -> Process:
        key = self.folder / "tls.key"
        self.apiserver = self.netns.start(
            *("apiserver", "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379"),
            *(f"--advertise-address={CLOUD_ADDRESS}", f"--secure-port={API_PORT}"),
            *(f"--tls-cert-file={self.ca_file}", f"--tls-private-key-file={key}"),
            *(f"--token-auth-file={self.folder / 'tokens.csv'}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={self.ca_file}", f"--service-account-signing-key-file={key}"),
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-cluster-ip-range={','.join(SERVICE_CIDRS)}",
            f"--disable-admission-plugins={self.disabled_admission}",
            *self._apiserver_flags,
        )
        wait_for(self._ready, "kube-apiserver", seconds=120, every=0.1)
        return self.apiserver

    def start_controller_manager(self, controllers: str, *flags: str) -> Process:
        flags += (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        return self.netns.start(
            "controllers", "kube-controller-manager", *flags, f"--controllers={controllers}"
        )

    def start_kube_proxy(self, node: Node, mode: str = "nftables", *flags: str) -> Process:
        return node.start(
            *("kube-proxy", "kube-proxy", f"--kubeconfig={self.kubeconfig}", f"--proxy-mode={mode}"),
            *(f"--hostname-override={node.name}", f"--cluster-cidr={','.join(CLUSTER_CIDRS)}"),
            *("--conntrack-max-per-core=0", "--oom-score-adj=0", *flags),
        )

    def write_kubeconfig(self, user: str, token: str) -> Path:
        path = self.folder / f"{user}.kubeconfig"
        cluster = {"server": API_URL, "certificate-authority": str(self.ca_file)}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
            "current-context": "lab",
        }
        path.write_text(json.dumps(content))
        return path

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        flags = (f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'kubectl'}")
        return self.netns.run("kubectl", *flags, *arguments, stdin=stdin)

    def connect(self) -> http.client.HTTPSConnection:
        """A connection of the caller's own, for use from another thread."""
        connection = http.client.HTTPSConnection(
            CLOUD_ADDRESS, API_PORT, timeout=120, context=ssl.create_default_context(cafile=self.ca_file)
        )
        with self.netns.entered():
            connection.connect()
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def request(
        self, method: str, path: str, body: object = None, over: http.client.HTTPSConnection | None = None
    ) -> Any:
        """PATCH is a merge patch."""
        connection = over or self._shared_connection()
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        try:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            content = response.read()
        except (OSError, http.client.HTTPException):
            connection.close()
            raise
        if response.status >= 300:
            raise ApiError(response.status, content.decode())
        return json.loads(content) if content.startswith(b"{") else content.decode()

    def find(self, path: str) -> Any:
        try:
            return self.request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def apply(self, *manifests: Manifest) -> None:
        """Create or replace each object, with its status."""
        for manifest in manifests:
            path = path_of(manifest)
            if self.find(path):
                self.request("PUT", path, manifest)
            else:
                self.request("POST", path.rpartition("/")[0], manifest)
            if "status" in manifest:
                self.request("PATCH", f"{path}/status", {"status": manifest["status"]})

    def delete(self, *manifests: Manifest) -> None:
        for manifest in manifests:
            self.request("DELETE", path_of(manifest))

    def reset(self) -> None:
        """Remove the Services, slices, Nodes and Namespaces that a lab has made."""
        for kind, version in (("Service", "v1"), ("EndpointSlice", "discovery.k8s.io/v1"), ("Node", "v1")):
            for item in self.request("GET", f"{_prefix(version)}/{kind.lower()}s")["items"]:
                if item["metadata"]["name"] != "kubernetes":
                    self.delete({**item, "kind": kind, "apiVersion": version})
        for item in self.request("GET", "/api/v1/namespaces")["items"]:
            name = item["metadata"]["name"]
            path = f"/api/v1/namespaces/{name}"
            if name not in _BUILT_IN_NAMESPACES:
                self.request("PUT", f"{path}/finalize", self.request("DELETE", path) | {"spec": {}})
            elif item["metadata"].get("annotations"):
                self.request("PATCH", path, {"metadata": {"annotations": None}})

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self.netns.close()
        shutil.rmtree(self.folder)

    def _shared_connection(self) -> http.client.HTTPSConnection:
        if self._connection and time.monotonic() - self._last_used > _IDLE_SECONDS:
            self._connection.close()
        if self._connection is None or self._connection.sock is None:
            self._connection = self.connect()
        self._last_used = time.monotonic()
        return self._connection

    def _ready(self) -> bool:
        if not self.apiserver.running:
            raise RuntimeError(f"kube-apiserver ended:\n{self.apiserver.output()[-2000:]}")
        try:
            return bool(self.request("GET", "/readyz"))
        except (OSError, http.client.HTTPException, ApiError):
            return False


def path_of(manifest: Manifest) -> str:
    kind, metadata = manifest["kind"], manifest["metadata"]
    plural = "endpoints" if kind == "Endpoints" else kind.lower() + ("es" if kind.endswith("s") else "s")
    plural = plural.replace("policys", "policies")
    cluster_scoped = kind in _CLUSTER_SCOPED or kind.startswith(("Cluster", "Validating"))
    within = "" if cluster_scoped else f"/namespaces/{metadata.get('namespace', 'default')}"
    return f"{_prefix(manifest['apiVersion'])}{within}/{plural}/{metadata['name']}"


def _prefix(api_version: str) -> str:
    return "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
