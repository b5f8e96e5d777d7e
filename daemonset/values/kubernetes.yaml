# Plain Kubernetes. Copy this file, and fill in what your cluster has.

# Required: the `server` of a kubelet's kubeconfig, such as https://192.0.2.1:6443.
apiServers: []
proxy:
  # kube-proxy's clusterCIDR. Needed if the network plugin does not use the Nodes' podCIDRs.
  clusterCIDRs: []
scope:
  # The node label that names a site, such as topology.kubernetes.io/zone.
  groupLabels: []
