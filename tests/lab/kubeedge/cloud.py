"""A control plane as KubeEdge's own chart leaves it: its custom resources, and cloudcore's stock role."""

import subprocess
from pathlib import Path

import yaml

from edgeproxy.lab import objects
from edgeproxy.lab.waiting import wait_for
from tests.lab.control_plane import ControlPlane

DAEMONSET = Path(__file__).parents[3] / "daemonset"
SYNCS = "/apis/reliablesyncs.kubeedge.io/v1alpha1"
CLOUDCORE = "system:serviceaccount:kubeedge:cloudcore"

READ, WRITE = ["get", "list", "watch"], ["create", "update", "patch", "delete"]
_RBAC = "rbac.authorization.k8s.io"

# (group, version, kind, plural, scope). The last stands for EdgeMesh's, whose watch turns a filter on.
_CUSTOM = [
    ("reliablesyncs.kubeedge.io", "v1alpha1", "ObjectSync", "objectsyncs", "Namespaced"),
    ("reliablesyncs.kubeedge.io", "v1alpha1", "ClusterObjectSync", "clusterobjectsyncs", "Cluster"),
    ("policy.kubeedge.io", "v1alpha1", "ServiceAccountAccess", "serviceaccountaccesses", "Namespaced"),
    ("rules.kubeedge.io", "v1", "Rule", "rules", "Namespaced"),
    ("rules.kubeedge.io", "v1", "RuleEndpoint", "ruleendpoints", "Namespaced"),
    *(
        ("operations.kubeedge.io", "v1alpha2", kind, f"{kind.lower()}s", "Cluster")
        for kind in ("NodeUpgradeJob", "ImagePrePullJob", "ConfigUpdateJob")
    ),
    ("networking.istio.io", "v1alpha3", "DestinationRule", "destinationrules", "Namespaced"),
]
_CORE = ["nodes", "nodes/status", "pods", "pods/status", "serviceaccounts/token", "configmaps", "secrets"]
# (group, resources, verbs), with the feature gate's rights. Nothing lets cloudcore read slices.
_STOCK_ROLE = [
    ("", [*_CORE, "services", "endpoints", "namespaces", "events"], [*READ, "create", "update", "patch"]),
    ("", ["persistentvolumes", "persistentvolumeclaims"], READ),
    ("coordination.k8s.io", ["leases"], [*READ, "create", "update"]),
    ("reliablesyncs.kubeedge.io", ["*"], READ + WRITE),
    ("rules.kubeedge.io", ["*"], READ + WRITE),
    ("operations.kubeedge.io", ["*"], READ),
    ("apiextensions.k8s.io", ["customresourcedefinitions"], READ),
    ("networking.istio.io", ["*"], READ),
    ("", ["serviceaccounts"], ["list", "watch"]),
    ("policy.kubeedge.io", ["*"], ["list", "watch", "create", "update", "delete"]),
    (_RBAC, ["roles", "rolebindings", "clusterroles", "clusterrolebindings"], ["list", "watch"]),
    ("certificates.k8s.io", ["certificatesigningrequests"], [*READ, "create"]),
    ("certificates.k8s.io", ["certificatesigningrequests/approval", "signers"], ["update", "approve"]),
]
_LEFT_BY_A_TEST = [
    f"{SYNCS}/clusterobjectsyncs",
    f"{SYNCS}/namespaces/default/objectsyncs",
    f"{SYNCS}/namespaces/kube-system/objectsyncs",
    "/api/v1/namespaces/kube-system/pods?gracePeriodSeconds=0",
    "/apis/policy.kubeedge.io/v1alpha1/namespaces/kube-system/serviceaccountaccesses",
    "/apis/certificates.k8s.io/v1/certificatesigningrequests",
]


class KubeEdgeCloud(ControlPlane):
    def __init__(self):
        super().__init__("--authorization-mode=Node")  # Beside RBAC.
        self._granted = []
        self.apply(objects.namespace("kubeedge"), *(_definition(*each) for each in _CUSTOM))
        self.apply(_named("v1", "ServiceAccount", "cloudcore", "kubeedge"))
        self.apply(*role_for("cloudcore", "User", CLOUDCORE, _STOCK_ROLE))
        self.apply(*role_for("edgemesh", "Group", "system:nodes", [("networking.istio.io", ["*"], READ)]))
        self.cloudcore_token = self.token_of("kubeedge", "cloudcore")
        for group, version, _, plural, _ in _CUSTOM:
            wait_for(lambda path=f"/apis/{group}/{version}/{plural}": self.find(path), plural)

    def token_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.request("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def allows(self, user, verb, group, resource, groups=()):
        review = {"user": user, "groups": list(groups)}
        resource, _, part = resource.partition("/")
        review["resourceAttributes"] = {
            "verb": verb,
            "group": group,
            "resource": resource,
            "subresource": part,
        }
        connection = self.connect()
        try:
            path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
            return self.request("POST", path, {"spec": review}, over=connection)["status"]["allowed"]
        finally:
            connection.close()

    def install_chart(self, *settings, without=()):
        """Its accounts and roles, from the values for KubeEdge. `without` names objects to leave out."""
        options = [f"--values={DAEMONSET / 'values/kubeedge.yaml'}", *(f"--set={each}" for each in settings)]
        command = ["helm", "template", "edgeproxy", DAEMONSET / "chart", "--namespace=kube-system", *options]
        rendered = yaml.safe_load_all(subprocess.run(command, capture_output=True, check=True).stdout)
        self.grant(
            *(m for m in rendered if m["kind"] != "DaemonSet" and m["metadata"]["name"] not in without)
        )

    def grant(self, *manifests):
        """Until the next `reset`."""
        self.apply(*manifests)
        self._granted += [each for each in manifests if each not in self._granted]
        self._wait_for_rbac()

    def reset(self):
        for process in self.netns.processes[2:]:  # All but etcd and the API server.
            if process.running:
                process.kill()
        super().reset()
        self.apply(objects.namespace("kubeedge"))
        for item in self.request("GET", "/api/v1/endpoints")["items"]:
            if item["metadata"]["name"] != "kubernetes":
                self.delete({**item, "kind": "Endpoints", "apiVersion": "v1"})
        for path in _LEFT_BY_A_TEST:
            self.request("DELETE", path)
        self.delete(*{(each["kind"], each["metadata"]["name"]): each for each in self._granted}.values())
        self._granted = []
        self._wait_for_rbac()

    def _wait_for_rbac(self):
        """The authorizer learns of roles and bindings in order, so a last pair shows that it has them all."""
        marker = role_for("marker", "User", "marker", [("", ["markers"], ["get"])])
        self.apply(*marker)
        wait_for(lambda: self.allows("marker", "get", "", "markers"), "the authorizer")
        self.delete(*marker)
        wait_for(lambda: not self.allows("marker", "get", "", "markers"), "the authorizer")


def role_for(name, kind, subject, rules):
    role = _named(f"{_RBAC}/v1", "ClusterRole", name)
    role["rules"] = [
        {"apiGroups": [group], "resources": what, "verbs": verbs} for group, what, verbs in rules
    ]
    binding = _named(f"{_RBAC}/v1", "ClusterRoleBinding", name)
    binding["roleRef"] = {"apiGroup": _RBAC, "kind": "ClusterRole", "name": name}
    binding["subjects"] = [{"apiGroup": _RBAC, "kind": kind, "name": subject}]
    return role, binding


def _named(api_version, kind, name, namespace=""):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": namespace}}


def _definition(group, version, kind, plural, scope):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": schema,
        "subresources": {"status": {}},
    }
    spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [served]}
    return _named("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.{group}") | {"spec": spec}
