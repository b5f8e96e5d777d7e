{{- if and .Values.prometheusOperator.enabled (not .Values.cleanup) -}}
{{- if regexMatch `^(127\.|\[::1\])` .Values.metricsAddress }}
{{- fail "prometheusOperator.enabled needs a metricsAddress that Prometheus can reach, such as 0.0.0.0:10249" }}
{{- end -}}
{{- $name := include "edgeproxy.name" . -}}
{{- $labels := merge (include "edgeproxy.labels" . | fromYaml) .Values.prometheusOperator.labels | toYaml -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: edgeproxy
    {{- include "edgeproxy.labels" . | nindent 4 }}
  annotations:
    edgeproxy.io/probe: "false"
spec:
  clusterIP: None
  selector:
    {{- include "edgeproxy.agentSelector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ splitList ":" .Values.metricsAddress | last }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "edgeproxy.agentSelector" . | nindent 6 }}
  endpoints:
    - port: metrics
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- if .Values.hub.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-hub-metrics
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: edgeproxy-hub
    {{- include "edgeproxy.labels" . | nindent 4 }}
  annotations:
    edgeproxy.io/probe: "false"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: edgeproxy-hub
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  ports:
    - {name: metrics, port: 8080}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}-hub
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: edgeproxy-hub
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  endpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}-hub
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- .Files.Get "alerts-hub.yaml" | nindent 2 }}
{{- end }}
{{- end }}
