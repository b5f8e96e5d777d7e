# What the cluster runs before edgeproxy comes: a server and a client on each node.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: stock}
spec:
  selector:
    matchLabels: {app: stock}
  template:
    metadata:
      labels: {app: stock}
    spec:
      containers:
        - name: stock
          image: registry.k8s.io/e2e-test-images/agnhost:2.53
          args: [serve-hostname, --port=8080]
          ports: [{containerPort: 8080, hostPort: 8081}]
          readinessProbe:
            tcpSocket: {port: 8080}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 10
---
apiVersion: v1
kind: Service
metadata: {name: stock}
spec:
  type: NodePort
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.20
  clusterIPs: [10.96.0.20, "fd96::20"]
  selector: {app: stock}
  ports:
    - {name: tcp, port: 80, targetPort: 8080, nodePort: 30080}
    - {name: udp, port: 80, targetPort: 8080, nodePort: 30080, protocol: UDP}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: till}
spec:
  selector:
    matchLabels: {app: till}
  template:
    metadata:
      labels: {app: till}
    spec:
      containers:
        - {name: till, image: "registry.k8s.io/e2e-test-images/agnhost:2.53", args: [pause]}
