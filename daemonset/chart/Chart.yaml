apiVersion: v2
name: edgeproxy
description: Service routing and cluster DNS for Kubernetes edge nodes, kept inside the node's group
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.22.0-0" # DaemonSets surge from 1.22.
