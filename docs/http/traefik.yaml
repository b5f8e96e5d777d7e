# Traefik on the gateway nodes of each group, behind the group's gateway address. ../http.md explains it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: front-door
spec:
  selector:
    matchLabels: {app: front-door}
  template:
    metadata:
      labels: {app: front-door}
    spec:
      nodeSelector:
        edgeproxy.io/gateway: "true"
      automountServiceAccountToken: false # It never talks to the API server.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: traefik
          image: docker.io/library/traefik:v3.7.1
          args:
            - --entrypoints.http.address=:8000
            - --entrypoints.https.address=:8443
            - --entrypoints.https.http.tls=true
            - --entrypoints.traefik.address=:9000
            - --ping=true
            - --providers.file.directory=/run/front-door
            # A connection for each request, so that each follows the scope and the probes as they are now.
            - --serverstransport.maxidleconnsperhost=-1
            - --serverstransport.forwardingtimeouts.dialtimeout=2s
            - --global.checknewversion=false
          ports:
            - {name: http, containerPort: 8000}
            - {name: https, containerPort: 8443}
          readinessProbe:
            httpGet: {path: /ping, port: 9000}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 25m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: site, mountPath: /run/front-door, readOnly: true}
      volumes:
        # One folder for both, since Traefik watches only that of its routes for a renewed certificate.
        - name: site
          projected:
            sources:
              - configMap: {name: front-door}
              - secret: {name: front-door}
---
apiVersion: v1
kind: Service
metadata:
  name: front-door
  annotations:
    edgeproxy.io/scope: group
    edgeproxy.io/gateway-addresses: "*=192.168.1.100"
spec:
  type: LoadBalancer
  loadBalancerClass: edgeproxy.io/gateway
  externalTrafficPolicy: Local # Traefik sees the client's own address.
  allocateLoadBalancerNodePorts: false
  selector: {app: front-door}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: https, port: 443, targetPort: https}
