# OpenYurt: edge nodes read the cluster through their own YurtHub. Cloud nodes keep kube-proxy.
platform: openyurt
apiServers: [https://169.254.2.1:10268]
nodeSelector:
  openyurt.io/is-edge-worker: "true"
