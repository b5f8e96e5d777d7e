{{- $on := .Values.hub.controllers }}
{{- $slices := ne (toString $on.groupSlices) "false" }}
{{- if and .Values.cleanup .Values.hub.enabled (or $on.gatewayAddresses $slices) }}
{{- /* A hook, so that it runs once the hub has been told to stop, and Helm waits for it. */}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "edgeproxy.name" . }}-hub-cleanup
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: edgeproxy-hub-cleanup
    {{- include "edgeproxy.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 3600 # Helm does not uninstall a hook that failed.
  template:
    metadata:
      labels:
        app.kubernetes.io/name: edgeproxy-hub-cleanup
        {{- include "edgeproxy.labels" . | nindent 8 }}
    spec:
      restartPolicy: Never
      # The API server's ClusterIP may have gone with the agents, so it goes there as they did.
      hostNetwork: true
      dnsPolicy: Default
      {{- include "edgeproxy.hubPod" . | nindent 6 }}
      containers:
        - name: cleanup
          args:
            - hub
            - --cleanup
            - --lease-namespace={{ .Release.Namespace }}
            {{- if not $on.gatewayAddresses }}
            - --no-gateway-addresses
            {{- end }}
            {{- if not $slices }}
            - --no-group-slices
            {{- end }}
          {{- /* On the edge platforms, cloud nodes keep kube-proxy, and `apiServers` is for edge nodes only. */}}
          {{- $server := first .Values.apiServers | default "" | trimSuffix "/" | urlParse }}
          {{- if and (eq .Values.platform "kubernetes") (eq $server.scheme "https") (not $server.path) }}
          env:
            - {name: KUBERNETES_SERVICE_HOST, value: {{ quote $server.hostname }}}
            - {name: KUBERNETES_SERVICE_PORT, value: {{ regexFind ":[0-9]+$" $server.host | trimPrefix ":" | default "443" | quote }}}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "edgeproxy.hubContainer" . | nindent 10 }}
{{- end }}
