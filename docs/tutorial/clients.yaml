apiVersion: v1
kind: Pod
metadata:
  name: client-a
spec:
  nodeSelector: {apps.kubeedge.io/belonging-to: park-a}
  containers:
    - {name: client, image: "registry.k8s.io/e2e-test-images/agnhost:2.53", args: [pause]}
---
apiVersion: v1
kind: Pod
metadata:
  name: client-b
spec:
  nodeSelector: {apps.kubeedge.io/belonging-to: park-b}
  containers:
    - {name: client, image: "registry.k8s.io/e2e-test-images/agnhost:2.53", args: [pause]}
