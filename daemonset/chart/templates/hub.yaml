{{- if and .Values.hub.enabled (not .Values.cleanup) }}
{{- $on := .Values.hub.controllers }}
{{- if not (or $on.nodeGroups $on.edgeApplications $on.gatewayAddresses) }}
{{- fail "hub.enabled needs at least one of hub.controllers" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "edgeproxy.name" . }}-hub
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: edgeproxy-hub
    {{- include "edgeproxy.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.hub.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: edgeproxy-hub
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: edgeproxy-hub
        {{- include "edgeproxy.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "edgeproxy.name" . }}-hub
      enableServiceLinks: false
      {{- with .Values.hub.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.hub.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        nodeAffinity: {{- /* It belongs beside the API server, not behind a thin uplink. */}}
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  - {key: node-role.kubernetes.io/edge, operator: DoesNotExist}
                  - {key: apps.kubeedge.io/belonging-to, operator: DoesNotExist}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: hub
          image: {{ include "edgeproxy.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - hub
            - --lease-namespace={{ .Release.Namespace }}
            - --log-format={{ .Values.logs.format }}
            - --log-level={{ .Values.logs.level }}
            {{- if not $on.nodeGroups }}
            - --no-node-groups
            {{- end }}
            {{- if not $on.edgeApplications }}
            - --no-edge-applications
            {{- end }}
            {{- if not $on.gatewayAddresses }}
            - --no-gateway-addresses
            {{- end }}
          resources: {{- toYaml .Values.hub.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}
