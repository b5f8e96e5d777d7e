# KubeEdge: edge nodes read the cluster through their own MetaServer. Cloud nodes keep kube-proxy.
# It needs metaServer in edgecore and dynamicController in cloudcore, which are both off by default.
platform: kubeedge
# With the feature gate requireAuthorization, use https://127.0.0.1:10550.
apiServers: [http://127.0.0.1:10550]
kubeedge:
  # Set it if cloudcore enforces cloudHub.authorization.
  cloudHubAuthorization: false
nodeSelector:
  node-role.kubernetes.io/edge: ""
