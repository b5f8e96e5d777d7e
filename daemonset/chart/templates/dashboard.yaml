{{- $dashboard := .Values.grafanaDashboard | default dict }}
{{- if and $dashboard.enabled (not .Values.cleanup) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "edgeproxy.name" . }}-dashboard
  namespace: {{ $dashboard.namespace | default .Release.Namespace | quote }}
  labels:
    grafana_dashboard: "1" {{- /* What the sidecar of Grafana's chart looks for. */}}
    {{- include "edgeproxy.labels" . | nindent 4 }}
data:
  edgeproxy.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
