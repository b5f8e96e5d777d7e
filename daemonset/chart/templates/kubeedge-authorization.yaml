{{- /* What KubeEdge's two authorization modes need, beyond the roles of its own chart. */}}
{{- $name := include "edgeproxy.name" . }}
{{- $checksTokens := include "edgeproxy.usesToken" . }}
{{- $actsAsNodes := .Values.kubeedge.cloudHubAuthorization }}
{{- if and (eq .Values.platform "kubeedge") (not .Values.cleanup) (or $checksTokens $actsAsNodes) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-cloudcore-authorization
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
rules:
  {{- if $checksTokens }}
  # requireAuthorization: cloudcore copies the agent's account and roles to the node, for MetaServer to check.
  - apiGroups: [policy.kubeedge.io]
    resources: [serviceaccountaccesses]
    verbs: [get]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings, clusterroles, clusterrolebindings]
    verbs: [get]
  {{- end }}
  {{- if $actsAsNodes }}
  # cloudHub.authorization: cloudcore lists as the node, and asks whether the node may watch.
  - apiGroups: [""]
    resources: [users]
    verbs: [impersonate]
  - apiGroups: [""]
    resources: [groups]
    resourceNames: [system:nodes]
    verbs: [impersonate]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-cloudcore-authorization
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-cloudcore-authorization}
subjects:
  {{- with .Values.kubeedge.cloudcore }}
  - {kind: ServiceAccount, namespace: {{ .namespace }}, name: {{ .serviceAccount }}}
  {{- end }}
{{- if $actsAsNodes }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-nodes
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: system:nodes}
{{- end }}
{{- end }}
