"""A control plane with the CRDs, on which hubs run as the chart would run them."""

import json
import sys
import tempfile
from pathlib import Path

import yaml

from edgeproxy.lab.network import CLOUD_ADDRESS
from edgeproxy.lab.waiting import wait_for
from tests.lab.control_plane import API_PORT, ControlPlane, path_of

ROOT = Path(__file__).parents[3]
PATIENCE = 60
NAMESPACE = "edge-system"

_ACCOUNT = f"system:serviceaccount:{NAMESPACE}:edgeproxy-hub"
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "users": [_ACCOUNT]}],
}
# What kubelet does for a pod, in a mount namespace of the process's own.
_IN_A_POD = """
    secrets=/run/secrets/kubernetes.io/serviceaccount
    mkdir -p $secrets && mount --bind "$1" $secrets && shift && exec "$@"
"""


class Cloud(ControlPlane):
    def __init__(self):
        audit = Path(tempfile.mkdtemp(prefix="audit-", dir="/run"))
        (audit / "policy").write_text(json.dumps(_AUDIT_POLICY))
        self._audit_log = audit / "log"
        super().__init__(
            f"--audit-policy-file={audit / 'policy'}",
            f"--audit-log-path={self._audit_log}",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        )
        self.hub = None
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
        self.install_chart()
        self.secrets = self.folder / "serviceaccount"
        self.secrets.mkdir()
        (self.secrets / "ca.crt").write_text(self.ca_file.read_text())
        request = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/edgeproxy-hub/token"
        (self.secrets / "token").write_text(self.request("POST", request, {"spec": {}})["status"]["token"])

    def install_crds(self):
        self.kubectl("apply", "-f", ROOT / "daemonset/crds")
        self.kubectl("wait", "--for=condition=Established", "--timeout=60s", "-f", ROOT / "daemonset/crds")

    def install_chart(self, *settings):
        """The hub's RBAC is applied. Its Deployment is only checked, and its arguments are kept."""
        rendered = self.netns.run(
            *("helm", "template", "edgeproxy", ROOT / "daemonset/chart", f"--namespace={NAMESPACE}"),
            *(f"--set={each}" for each in ("hub.enabled=true", "apiServers={https://192.0.2.1}", *settings)),
            *("--show-only=templates/hub.yaml", "--show-only=templates/hub-rbac.yaml"),
        )
        deployment, *rbac = yaml.safe_load_all(rendered)
        self.request(
            "POST", path_of(deployment).rpartition("/")[0] + "?dryRun=All&fieldValidation=Strict", deployment
        )
        self.apply(*rbac)
        self.hub_arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]

    def start_hub(self, *flags):
        environment = {
            "KUBERNETES_SERVICE_HOST": CLOUD_ADDRESS,
            "KUBERNETES_SERVICE_PORT": str(API_PORT),
            "KUBECONFIG": "",
            "HOME": str(self.folder),
        }
        self.hub = self.netns.start(
            *("hub", "unshare", "--mount", "sh", "-c", _IN_A_POD, "sh", self.secrets),
            *(sys.executable, "-m", "edgeproxy", *self.hub_arguments, *flags),
            env=environment,
        )
        return self.hub

    def hub_requests(self):
        """(verb, URI, status) of all that hubs have asked, from the API server's audit log."""
        lines = self._audit_log.read_text().split("\n")[:-1]
        return [
            (each["verb"], each["requestURI"], each["responseStatus"]["code"])
            for each in map(json.loads, lines)
        ]

    def hub_writes(self):
        reads = ("get", "list", "watch")
        return [each for each in self.hub_requests() if each[0] not in reads and "/leases" not in each[1]]

    def put(self, manifest):
        """Create the object, or patch in its spec and metadata, which leaves what others wrote."""
        if self.find(path_of(manifest)):
            return self.patch(manifest, manifest)
        return self.request("POST", path_of(manifest).rpartition("/")[0], manifest)

    def patch(self, manifest, patch, subresource=""):
        return self.request("PATCH", path_of(manifest) + subresource, patch)

    def get(self, manifest):
        return self.find(path_of(manifest))

    def status(self, manifest):
        """Empty until the hub has seen the object's current spec."""
        live = self.get(manifest)
        status = live.get("status", {})
        return status if status.get("observedGeneration") == live["metadata"].get("generation") else {}

    def events(self, manifest):
        uid = self.get(manifest)["metadata"]["uid"]
        # The API server posts Events of its own on Services.
        ours = f"source=edgeproxy-hub,involvedObject.uid={uid}"
        found = self.request("GET", f"/api/v1/events?fieldSelector={ours}")["items"]
        return sorted((each["reason"], each["message"]) for each in found)

    def group_command(self, *arguments):
        return self.netns.attempt(
            sys.executable, "-m", "edgeproxy", "group", *arguments, f"--kubeconfig={self.kubeconfig}"
        )

    def table(self, plural):
        """`kubectl get`, as the first words of each line."""
        return [line.split() for line in self.kubectl("get", plural).splitlines()]


def until(condition, what):
    return wait_for(condition, what, PATIENCE, every=0.05)


def until_equal(observe, expected):
    seen = []
    try:
        until(lambda: seen.append(observe()) or seen[-1] == expected, repr(expected))
    except TimeoutError:
        assert seen[-1] == expected
