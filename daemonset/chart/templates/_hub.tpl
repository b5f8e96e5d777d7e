{{/* What the pods of the hub and of its cleanup share. */}}
{{- define "edgeproxy.hubPod" -}}
serviceAccountName: {{ include "edgeproxy.name" . }}-hub
enableServiceLinks: false
{{- with .Values.hub.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.hub.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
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
{{- end }}

{{- define "edgeproxy.hubContainer" -}}
image: {{ include "edgeproxy.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.hub.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
