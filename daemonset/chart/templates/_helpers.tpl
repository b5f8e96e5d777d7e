{{- define "edgeproxy.name" -}}
{{ .Release.Name }}
{{- end }}

{{- define "edgeproxy.labels" -}}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "edgeproxy.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "edgeproxy.agentSelector" -}}
app.kubernetes.io/name: edgeproxy
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* "true" if the agent signs in with its ServiceAccount. A token never leaves the node in the clear. */}}
{{- define "edgeproxy.usesToken" -}}
{{- $secure := 0 }}
{{- range .Values.apiServers }}{{ if hasPrefix "https:" . }}{{ $secure = add1 $secure }}{{ end }}{{ end }}
{{- if and $secure (ne (int $secure) (len .Values.apiServers)) }}
{{- fail "apiServers mixes http and https: use one of them" }}
{{- end }}
{{- /* YurtHub's plain port. With no token, it would sign as the node, which may not list what we need. */}}
{{- if or $secure (eq (join "," .Values.apiServers) "http://127.0.0.1:10261") }}true{{ end }}
{{- end }}

{{/* What the agent's pod and the cleanup pod share, so that they run on the same nodes. */}}
{{- define "edgeproxy.onEachNode" -}}
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
{{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" "imagePullSecrets" }}
{{- with get $.Values $key }}
{{ toYaml (dict $key .) }}
{{- end }}
{{- end }}
{{- with .Values.podSecurityContext }}
{{ toYaml (dict "securityContext" .) }}
{{- end }}
{{- end }}

{{/* Takes the list of capabilities. */}}
{{- define "edgeproxy.confined" -}}
securityContext:
  runAsUser: 0 {{- /* Kubernetes gives added capabilities only to root. */}}
  privileged: false
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: [{{ join ", " . }}]
    {{- end }}
{{- end }}

{{- define "edgeproxy.hostMounts" -}}
- {name: state, mountPath: /var/lib/edgeproxy}
- {name: xtables-lock, mountPath: /run/xtables.lock}
{{- end }}

{{- define "edgeproxy.hostVolumes" -}}
- name: state
  hostPath: {path: {{ .Values.stateDir | quote }}, type: DirectoryOrCreate}
- name: xtables-lock
  hostPath: {path: /run/xtables.lock, type: FileOrCreate}
{{- end }}
