{{- if not .Values.cleanup -}}
{{- $name := include "edgeproxy.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  {{- if ne .Values.platform "kubernetes" }}
  # To read again a slice that MetaServer has damaged in a list.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get]
  # For default/kubernetes, and for an edge platform that serves no slices.
  - apiGroups: [""]
    resources: [endpoints]
    verbs: [get, list, watch]
  {{- end }}
  {{- if eq .Values.platform "kubeedge" }}
  # To learn which right is missing, which MetaServer hides. An API server grants this to everyone.
  - apiGroups: [authorization.k8s.io]
    resources: [selfsubjectaccessreviews]
    verbs: [create]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace }}, name: {{ $name }}}
{{- if eq .Values.platform "kubeedge" }}
---
# Bound directly, since only newer releases of KubeEdge aggregate roles into cloudcore's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-cloudcore
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
  annotations:
    # A node that is offline at uninstall still watches slices when it returns, and a watch that
    # cloudcore may not make stalls it for all nodes.
    helm.sh/resource-policy: keep
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-cloudcore
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-cloudcore}
subjects:
  {{- with .Values.kubeedge.cloudcore }}
  - {kind: ServiceAccount, namespace: {{ .namespace }}, name: {{ .serviceAccount }}}
  {{- end }}
{{- end }}
{{- end }}
