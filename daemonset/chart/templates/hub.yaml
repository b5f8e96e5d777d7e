{{- if and .Values.hub.enabled (not .Values.cleanup) }}
{{- $on := .Values.hub.controllers }}
{{- $slices := ne (toString $on.groupSlices) "false" }}
{{- if not (or $on.nodeGroups $on.edgeApplications $on.gatewayAddresses $slices) }}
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
      {{- include "edgeproxy.hubPod" . | nindent 6 }}
      containers:
        - name: hub
          args:
            - hub
            - --lease-namespace={{ .Release.Namespace }}
            - --health-address=[::]:8081
            - --metrics-address=[::]:8080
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
            {{- if $slices }}
            - {{ print "--default-scope=" .Values.scope.default | quote }}
            {{- range .Values.scope.groupLabels }}
            - {{ print "--group-label=" . | quote }}
            {{- end }}
            {{- else }}
            - --no-group-slices
            {{- end }}
          ports:
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          # Slow to act, since the Lease already replaces a leader that hangs.
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          {{- include "edgeproxy.hubContainer" . | nindent 10 }}
{{- end }}
