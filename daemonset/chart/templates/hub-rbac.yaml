{{- /* It stays through `cleanup`, for a hub that is stopping and for the Job that follows it. */}}
{{- if .Values.hub.enabled }}
{{- $name := printf "%s-hub" (include "edgeproxy.name" .) }}
{{- $on := .Values.hub.controllers }}
{{- $slices := ne (toString $on.groupSlices) "false" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgeproxy.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "edgeproxy.labels" . | nindent 4 }}
rules: {{- /* A controller that is off takes its rights with it. */}}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if $on.nodeGroups }}
  - {apiGroups: [apps.kubeedge.io], resources: [nodegroups], verbs: [list, watch, patch]}
  - {apiGroups: [apps.kubeedge.io], resources: [nodegroups/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  {{- end }}
  {{- if $on.edgeApplications }}
  - {apiGroups: [apps.kubeedge.io], resources: [edgeapplications], verbs: [list, watch]}
  - {apiGroups: [apps.kubeedge.io], resources: [edgeapplications/status], verbs: [patch]}
  - {apiGroups: [apps.kubeedge.io], resources: [edgeapplications/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs, cronjobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services, configmaps, persistentvolumeclaims]
    verbs: [get, list, watch, create, patch, delete]
  {{- end }}
  {{- if $on.gatewayAddresses }}
  - {apiGroups: [apps.kubeedge.io], resources: [nodegroups], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [services/status], verbs: [patch]}
  {{- end }}
  {{- if $slices }}
  - {apiGroups: [""], resources: [services, namespaces], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch, create, patch, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "edgeproxy.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgeproxy.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [edgeproxy-hub], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "edgeproxy.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
