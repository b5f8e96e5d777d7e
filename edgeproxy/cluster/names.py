"""The labels and annotations that edgeproxy reads."""

SCOPE = "edgeproxy.io/scope"
SLICE_GROUP = "edgeproxy.io/group"
PROBE = "edgeproxy.io/probe"
RELAY = "edgeproxy.io/relay"
GATEWAY = "edgeproxy.io/gateway"  # Both the node label and the loadBalancerClass.
GATEWAY_ADDRESSES = "edgeproxy.io/gateway-addresses"
GATEWAY_POOL = "edgeproxy.io/gateway-pool"
WIREGUARD = "edgeproxy.io/wireguard"
WIREGUARD_NUMBER = "edgeproxy.io/wireguard-number"
WIREGUARD_ACCEPTED = "edgeproxy.io/wireguard-accepted-key"
SLICES = "edgeproxy.io/slices"  # A Service's label, which its slices get too.
PER_GROUP = "per-group"  # Its one value.
FOR_GROUP, FOR_SERVICE = "edgeproxy.io/for-group", "edgeproxy.io/for-service"  # The labels of a group slice.
GROUP_ENDPOINTS = "edgeproxy.io/endpoints"  # Its annotation.

KUBEEDGE_GROUP = "apps.kubeedge.io/belonging-to"
KUBEEDGE_TOPOLOGY = "apps.kubeedge.io/service-topology"
EDGEMESH_PROXY_NAME = "service.edgemesh.kubeedge.io/service-proxy-name"
OPENYURT_TOPOLOGY = "openyurt.io/topologyKeys"
OPENYURT_DISCARD = "svc.openyurt.io/discard"
OPENYURT_LISTEN = "nodeport.openyurt.io/listen"
OPENYURT_POOL = "apps.openyurt.io/nodepool"
SUPEREDGE_TOPOLOGY = "topologyKeys"

SERVICE_NAME = "kubernetes.io/service-name"
PROXY_NAME = "service.kubernetes.io/service-proxy-name"
TOPOLOGY_MODE = "service.kubernetes.io/topology-mode"
TOPOLOGY_HINTS = "service.kubernetes.io/topology-aware-hints"  # The older name of TOPOLOGY_MODE.
ZONE = "topology.kubernetes.io/zone"

GROUP_LABELS = (KUBEEDGE_GROUP, OPENYURT_POOL, "apps.openyurt.io/desired-nodepool")

# A Service record keeps only these, so that other metadata costs no memory and causes no work.
SERVICE_LABELS = frozenset({PROXY_NAME, EDGEMESH_PROXY_NAME, SLICES})
SERVICE_ANNOTATIONS = frozenset(
    {
        SCOPE,
        PROBE,
        GATEWAY_ADDRESSES,
        KUBEEDGE_TOPOLOGY,
        OPENYURT_TOPOLOGY,
        OPENYURT_DISCARD,
        OPENYURT_LISTEN,
        SUPEREDGE_TOPOLOGY,
        TOPOLOGY_MODE,
        TOPOLOGY_HINTS,
    }
)
