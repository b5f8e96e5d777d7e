# k3s. Its servers' --disable-kube-proxy holds for every node, so every node needs the agent.
# Servers and agents both offer the API on this port.
apiServers: [https://127.0.0.1:6444]
standby:
  staticPodPath: /var/lib/rancher/k3s/agent/pod-manifests
proxy:
  clusterCIDRs: [10.42.0.0/16]
dns:
  # The nodes' names, which k3s keeps in kube-system for its CoreDNS. With --disable=coredns there are none:
  # set configMap to "".
  hostsFrom: {configMap: coredns, key: NodeHosts}
