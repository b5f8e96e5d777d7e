# Made from the chart by render.sh: do not edit. docs/install.md says what to replace.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: edgeproxy
  namespace: kube-system
  labels:
    app.kubernetes.io/instance: "edgeproxy"
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: edgeproxy
  labels:
    app.kubernetes.io/instance: "edgeproxy"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: edgeproxy
  labels:
    app.kubernetes.io/instance: "edgeproxy"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edgeproxy}
subjects:
  - {kind: ServiceAccount, namespace: kube-system, name: edgeproxy}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: edgeproxy
  namespace: kube-system
  labels:
    app.kubernetes.io/name: edgeproxy
    app.kubernetes.io/instance: "edgeproxy"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: edgeproxy
      app.kubernetes.io/instance: "edgeproxy"
  # The new pod starts beside the old one and takes over its sockets, so nothing is lost.
  # Do not add minReadySeconds: the controller has one timer for all nodes, so it would leave old pods running.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: edgeproxy
        app.kubernetes.io/instance: "edgeproxy"
        app.kubernetes.io/version: "0.1.0"
    spec:
      serviceAccountName: edgeproxy
      automountServiceAccountToken: true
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
      containers:
        # No ports are declared: on the host network they would keep the new pod from being scheduled.
        - name: edgeproxy
          image: localhost/edgeproxy:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --probe-dir=/run/edgeproxy
            - --platform=kubernetes
            - --api-server=https://api-server.invalid
            - --token-file=/var/run/secrets/kubernetes.io/serviceaccount/token
            - --ca-file=/var/run/secrets/kubernetes.io/serviceaccount/ca.crt
            - --default-scope=group,cluster
            - --backend=auto
            - --manage=all
            - --edgemesh-filter=skip-labelled
            - --pod-network=routed
            - --cluster-domain=cluster.local
            - --dns-address=169.254.96.16
            - --health-address=0.0.0.0:10256
            - --metrics-address=127.0.0.1:10249
            - --log-format=text
            - --log-level=info
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: EDGEPROXY_MEMORY_LIMIT
              valueFrom:
                resourceFieldRef: {resource: limits.memory, divisor: 1Mi}
          securityContext:
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, NET_BIND_SERVICE, NET_RAW]
          terminationMessagePolicy: FallbackToLogsOnError
          # Files, since an HTTP probe could be answered by the other pod of an upgrade.
          readinessProbe:
            exec:
              command: [test, -f, /run/edgeproxy/ready]
            periodSeconds: 10
            timeoutSeconds: 10 # On a busy node, starting any command can take more than the default 1 s.
          # The agent makes this file every 5 s. Removing it tests that without trusting the clock.
          livenessProbe:
            exec:
              command: [rm, /run/edgeproxy/live]
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 25m
              memory: 64Mi
          volumeMounts:
            - {name: state, mountPath: /var/lib/edgeproxy}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: cni-results, mountPath: /var/lib/cni/results, readOnly: true}
            - {name: probes, mountPath: /run/edgeproxy}
      volumes:
        - name: state
          hostPath: {path: "/var/lib/edgeproxy", type: DirectoryOrCreate}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: cni-results
          hostPath: {path: "/var/lib/cni/results", type: DirectoryOrCreate}
        - name: probes
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
