{{- /*
The right to publish a key, and the policy that narrows it to that. They stand or fall together: without the
policy, any one node's token could rewrite every Node's status. Before 1.30 there are no such policies, and a
token does not name its node.
*/}}
{{- $name := printf "%s-wireguard" (include "edgeproxy.name" .) }}
{{- $on := include "edgeproxy.wireguard" . }}
{{- if and $on (not .Values.cleanup) (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $agent := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "edgeproxy.name" .) }}
{{- $users := list $agent }}
{{- if eq .Values.platform "kubeedge" }}
{{- with .Values.kubeedge.cloudcore }}
{{- $users = append $users (printf "system:serviceaccount:%s:%s" .namespace .serviceAccount) }}
{{- end }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    # Whoever can be made to ask from a node. All others count as administrators.
    - name: from-a-node
      expression: >-
        request.userInfo.username in {{ toJson $users }} || request.userInfo.username.startsWith('system:node:')
  variables:
    - {name: isAgent, expression: "request.userInfo.username == '{{ $agent }}'"}
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: labels, expression: "object.metadata.?labels.orValue({})"}
    - {name: oldLabels, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: key, expression: "string(variables.annotations[?'edgeproxy.io/wireguard'].orValue(''))"}
    - {name: oldKey, expression: "string(variables.oldAnnotations[?'edgeproxy.io/wireguard'].orValue(''))"}
    - {name: firstKey, expression: "variables.oldKey.trim().find('[A-Za-z0-9+/]{43}=$')"}
  validations:
    - message: an edgeproxy agent may write only to its own Node, with its pod's token
      expression: >-
        !variables.isAgent ||
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    - message: an edgeproxy agent may change only edgeproxy.io/wireguard and edgeproxy.io/wireguard-number
      expression: >-
        !variables.isAgent || (
        object.?spec == oldObject.?spec && object.?status == oldObject.?status &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.annotations.all(k, k == 'edgeproxy.io/wireguard' || k in variables.oldAnnotations) &&
        variables.oldAnnotations.all(k, k == 'edgeproxy.io/wireguard' ||
          variables.annotations[?k] == variables.oldAnnotations[?k]) &&
        variables.labels.all(k, k == 'edgeproxy.io/wireguard-number' || k in variables.oldLabels) &&
        variables.oldLabels.all(k, k == 'edgeproxy.io/wireguard-number' ||
          variables.labels[?k] == variables.oldLabels[?k]))
    - message: a node may publish only its own key
      expression: >-
        variables.key == variables.oldKey || !request.userInfo.username.startsWith('system:node:') ||
        request.userInfo.username == 'system:node:' + object.metadata.name
    - message: only an administrator may change edgeproxy.io/wireguard-accepted-key
      expression: >-
        variables.annotations[?'edgeproxy.io/wireguard-accepted-key'] ==
        variables.oldAnnotations[?'edgeproxy.io/wireguard-accepted-key']
    - message: edgeproxy.io/wireguard must be a number and a key, and end with the Node's first key
      expression: >-
        variables.key == variables.oldKey ||
        (variables.key.matches('^[0-9]{1,8}( [A-Za-z0-9+/]{43}=){1,2}$') && variables.key.endsWith(variables.firstKey))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "edgeproxy.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace }}, name: {{ include "edgeproxy.name" . }}}
{{- end }}
