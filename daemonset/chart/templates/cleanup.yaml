{{- if .Values.cleanup -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "edgeproxy.name" . }}-cleanup
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: edgeproxy-cleanup
    {{- include "edgeproxy.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: edgeproxy-cleanup
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: edgeproxy-cleanup
        {{- include "edgeproxy.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      {{- include "edgeproxy.onEachNode" . | nindent 6 }}
      initContainers:
        # It refuses while an agent still runs on the node, and the kubelet then tries it again.
        - name: cleanup
          image: {{ include "edgeproxy.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [cleanup]
          {{- include "edgeproxy.confined" (list "NET_ADMIN" "NET_RAW") | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- include "edgeproxy.hostMounts" . | nindent 12 }}
        {{- if include "edgeproxy.standbyFolder" . }}
        - {{ include "edgeproxy.standbyKeeper" (list . "purge") | indent 10 | trim }}
        {{- end }}
      containers:
        # A pod that is ready means a node that is clean.
        - name: done
          image: {{ include "edgeproxy.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [sleep, infinity]
          {{- include "edgeproxy.confined" list | nindent 10 }}
      volumes:
        {{- include "edgeproxy.hostVolumes" . | nindent 8 }}
        {{- if include "edgeproxy.standbyFolder" . }}
        {{- include "edgeproxy.standbyVolume" . | nindent 8 }}
        {{- end }}
{{- end }}
