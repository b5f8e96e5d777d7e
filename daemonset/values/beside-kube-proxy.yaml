# Take only the Services that an annotation gives a scope. kube-proxy and CoreDNS keep the rest.
# Give this file after the one for your platform.
proxy:
  manage: scoped
# kube-proxy has the usual ports.
healthAddress: 0.0.0.0:10356
metricsAddress: 127.0.0.1:10349
