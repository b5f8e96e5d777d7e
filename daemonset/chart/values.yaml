# docs/reference.md describes the flags that these values set. ../values has a file for each platform.

image:
  # No image is published: build one and push it, as docs/install.md shows.
  repository: localhost/edgeproxy
  tag: "" # By default the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# kubernetes, kubeedge or openyurt: whose API the agents read.
platform: kubernetes
# Required. Where a node reaches the API without kube-proxy or cluster DNS, so not the ClusterIP of
# default/kubernetes. Further addresses are for failover. With https, the pod's ServiceAccount is used.
apiServers: []

scope:
  default: group,cluster
  groupLabels: [] # By default KubeEdge's and OpenYurt's.
  nodeLocalOnly: false

proxy:
  enabled: true
  backend: auto # auto, nftables, iptables or iptables-legacy
  manage: all # all, or scoped: only Services that an annotation gives a scope
  edgemeshFilter: skip-labelled # skip-labelled or only-labelled
  podNetwork: routed # routed or unrouted
  markMask: "" # The bits of marks that the agent may use, in quotes. By default "0x5fff".
  clusterCIDRs: [] # By default each Node's podCIDRs.
  gatewayCIDRs: [] # Gateway addresses must lie in these.
  gatewayLink: "" # The link for gateway addresses, where the subnet does not settle it.
  localhostNodePorts: false # Also serve NodePorts on 127.0.0.1, as for a registry that the runtime pulls from.

# Services between sites and the cloud, encrypted and across NAT, as docs/wireguard.md shows.
wireguard:
  mode: "off" # off, between-groups or all
  rendezvous: [] # Nodes that all can reach, and where, as in  [cloud=192.0.2.1:4795]

dns:
  enabled: true
  clusterDomain: cluster.local
  addresses: [169.254.96.16]
  kubeDNSTakeover: true
  conntrack: false
  # auto, on or off: whether an eBPF program answers pods. With off the pod does without the capability BPF.
  kernel: auto
  upstreams: [] # By default those of the node.
  stubDomains: {} # As in  corp.example: [192.0.2.53]
  # A pod gets a copy of the node's resolv.conf when it starts. To follow changes, name the node's own
  # file here, such as /run/systemd/resolve/resolv.conf. Its whole folder is mounted, read-only.
  resolvConf: ""
  # The site's own names, as docs/dns-names.md shows: the text of a zone file, and that of a hosts file.
  records: ""
  hosts: ""
  groups: {} # The same for one group's nodes, as in  east: {hosts: 192.0.2.9 printer.shop}
  hostsFrom: {configMap: "", key: hosts} # A hosts file in a ConfigMap of this namespace that others keep.
  logQueries: false

healthAddress: 0.0.0.0:10256
metricsAddress: 127.0.0.1:10249
# A ServiceMonitor, and alerts.yaml as a PrometheusRule. It needs a metricsAddress such as 0.0.0.0:10249.
prometheusOperator:
  enabled: false
  labels: {} # Those by which your Prometheus selects monitors and rules.
# dashboard.json as a ConfigMap, for the sidecar of Grafana's chart.
grafanaDashboard:
  enabled: false
  namespace: "" # One that the sidecar searches. By default the release's.

logs:
  format: text # text or json
  level: info # debug, info or warning

# Folders of the node.
stateDir: /var/lib/edgeproxy
cniResults: /var/lib/cni/results # "": do not follow pods that a reboot renumbers.

# Let the agent tune conntrack and switch IPv4 forwarding on, as docs/install.md lists. It mounts the node's
# /proc/sys/net, and needs no further privilege.
setSysctls: false

# A static pod that serves from the cache when the kubelet starts no agent, as after a reboot offline.
# Installing it takes write access to the kubelet's folder, which is as good as root: see docs/power-cuts.md.
standby:
  enabled: false
  staticPodPath: /etc/kubernetes/manifests # As in the kubelet's configuration.

extraArgs: []

# The request covers a usual site. The limit is over twice the peak measured at 5,000 Services, with a command
# running. A CPU limit would delay DNS. During an upgrade, a node needs room for two requests.
resources:
  requests: {cpu: 25m, memory: 64Mi}
  limits: {memory: 256Mi}
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
podAnnotations: {}
podSecurityContext:
  seccompProfile: {type: RuntimeDefault}
# How many nodes upgrade at once. Nodes that are offline count towards it until they return.
maxSurge: 25%

kubeedge:
  # MetaServer's requests are made by cloudcore, whose own role cannot read EndpointSlices.
  cloudcore: {namespace: kubeedge, serviceAccount: cloudcore}
  # Set it if cloudcore enforces cloudHub.authorization, and so makes those requests as the node. Every node
  # may then read what the agent reads, and cloudcore may act as a node.
  cloudHubAuthorization: false

# In place of the agents, run `edgeproxy cleanup` on each node. It is the first step of uninstalling.
cleanup: false

# The optional controller for NodeGroups, EdgeApplications and gateway addresses. It needs the CRDs
# of daemonset/crds, or KubeEdge's own.
hub:
  enabled: false
  replicas: 2
  controllers:
    nodeGroups: true
    edgeApplications: true
    gatewayAddresses: true
    groupSlices: true
  resources:
    requests: {cpu: 25m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
