apiVersion: apps.kubeedge.io/v1alpha1
kind: NodeGroup
metadata:
  name: park-a
spec:
  matchLabels:
    example.com/park: a
---
apiVersion: apps.kubeedge.io/v1alpha1
kind: NodeGroup
metadata:
  name: park-b
spec:
  matchLabels:
    example.com/park: b
