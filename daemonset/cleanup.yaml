# Made from the chart by render.sh: do not edit. docs/install.md says what to replace.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: edgeproxy-cleanup
  namespace: kube-system
  labels:
    app.kubernetes.io/name: edgeproxy-cleanup
    app.kubernetes.io/instance: "edgeproxy"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: edgeproxy-cleanup
      app.kubernetes.io/instance: "edgeproxy"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: edgeproxy-cleanup
        app.kubernetes.io/instance: "edgeproxy"
        app.kubernetes.io/version: "0.1.0"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # It refuses while an agent still runs on the node, and the kubelet then tries it again.
        - name: cleanup
          image: localhost/edgeproxy:0.1.0
          imagePullPolicy: IfNotPresent
          args: [cleanup]
          securityContext:
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: /var/lib/edgeproxy}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      containers:
        # A pod that is ready means a node that is clean.
        - name: done
          image: localhost/edgeproxy:0.1.0
          imagePullPolicy: IfNotPresent
          command: [sleep, infinity]
          securityContext:
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: state
          hostPath: {path: "/var/lib/edgeproxy", type: DirectoryOrCreate}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
