# Removes kube-proxy's rules, with kube-proxy's own image, from the nodes that it has left.
# docs/migrate-kube-proxy.md says when, and what to replace.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-proxy-cleanup
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kube-proxy-cleanup}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kube-proxy-cleanup}
    spec:
      nodeSelector: {service-proxy: edgeproxy}
      # A kube-proxy that still ran would lose its rules under it, and then put them back.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {k8s-app: kube-proxy}
      tolerations: [{operator: Exists}]
      hostNetwork: true
      dnsPolicy: Default
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: cleanup
          image: KUBE_PROXY_IMAGE
          command: [kube-proxy, --cleanup]
          securityContext:
            capabilities:
              add: [NET_ADMIN, NET_RAW]
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      containers:
        # A pod that is ready means a node that is clean.
        - name: done
          image: EDGEPROXY_IMAGE
          command: [sleep, infinity]
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
