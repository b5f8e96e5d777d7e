# k3s, started with --disable-kube-proxy. Servers and agents both offer the API on this port.
apiServers: [https://127.0.0.1:6444]
proxy:
  clusterCIDRs: [10.42.0.0/16]
