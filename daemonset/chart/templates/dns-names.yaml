{{- if and (not .Values.cleanup) (or .Values.dns.records .Values.dns.hosts .Values.dns.groups) -}}
# Each agent reads `all.*`, and then the files of its own group. It follows changes, so no pod restarts.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "edgeproxy.name" . }}-dns-names
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: edgeproxy
    {{- include "edgeproxy.labels" . | nindent 4 }}
data:
  all.zone: {{ .Values.dns.records | default "" | toJson }}
  all.hosts: {{ .Values.dns.hosts | default "" | toJson }}
  {{- range $group, $names := .Values.dns.groups }}
  group.{{ $group }}.zone: {{ $names.records | default "" | toJson }}
  group.{{ $group }}.hosts: {{ $names.hosts | default "" | toJson }}
  {{- end }}
{{- end }}
