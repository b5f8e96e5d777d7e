{{- if not .Values.cleanup -}}
{{- $standby := include "edgeproxy.standbyFolder" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "edgeproxy.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: edgeproxy
    {{- include "edgeproxy.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "edgeproxy.agentSelector" . | nindent 6 }}
  # The new pod starts beside the old one and takes over its sockets, so nothing is lost.
  # Do not add minReadySeconds: the controller has one timer for all nodes, so it would leave old pods running.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ .Values.maxSurge }}, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: edgeproxy
        {{- include "edgeproxy.labels" . | nindent 8 }}
      {{- $default := ternary (dict "kubectl.kubernetes.io/default-container" "edgeproxy") dict (ne $standby "") }}
      {{- with merge dict (.Values.podAnnotations | default dict) $default }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "edgeproxy.name" . }}
      automountServiceAccountToken: {{ include "edgeproxy.usesToken" . | default "false" }}
      {{- include "edgeproxy.onEachNode" . | nindent 6 }}
      containers:
        # No ports are declared: on the host network they would keep the new pod from being scheduled.
        - name: edgeproxy
          image: {{ include "edgeproxy.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "edgeproxy.args" . | nindent 12 }}
            {{- if $standby }}
            - --standby-pod={{ include "edgeproxy.standbyDigest" . }}
            {{- end }}
          {{- include "edgeproxy.agentProcess" . | nindent 10 }}
          # Files, since an HTTP probe could be answered by the other pod of an upgrade.
          readinessProbe:
            exec:
              command: [test, -f, /run/edgeproxy/ready]
            periodSeconds: 10
            timeoutSeconds: 10 # On a busy node, starting any command can take more than the default 1 s.
          # The agent makes this file every 5 s. Removing it tests that without trusting the clock.
          livenessProbe:
            exec:
              command: [rm, /run/edgeproxy/live]
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            {{- include "edgeproxy.agentHostMounts" . | nindent 12 }}
            - {name: probes, mountPath: /run/edgeproxy}
            {{- if or .Values.dns.records .Values.dns.hosts .Values.dns.groups }}
            - {name: dns-names, mountPath: /run/dns-names, readOnly: true}
            {{- end }}
            {{- if (.Values.dns.hostsFrom | default dict).configMap }}
            - {name: dns-hosts, mountPath: /run/dns-hosts, readOnly: true}
            {{- end }}
        {{- if $standby }}
        # Only this container can write to the kubelet's folder. It listens on nothing.
        - {{ include "edgeproxy.standbyKeeper" (list . "install") | indent 10 | trim }}
            - {name: probes, mountPath: /run/edgeproxy}
          env:
            - {name: DIGEST, value: {{ include "edgeproxy.standbyDigest" . | quote }}}
            {{- /* The kubelet would expand $(NAME) here, and not in the static pod. */}}
            - {name: MANIFEST, value: {{ include "edgeproxy.standbyManifest" . | replace "$" "$$" | toJson }}}
          readinessProbe:
            exec:
              command: [test, -f, /run/edgeproxy/standby-installed]
            periodSeconds: 10
            timeoutSeconds: 10
        {{- end }}
      volumes:
        {{- include "edgeproxy.agentHostVolumes" . | nindent 8 }}
        - name: probes
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        {{- if $standby }}
        {{- include "edgeproxy.standbyVolume" . | nindent 8 }}
        {{- end }}
        {{- /* Optional, so that a missing ConfigMap never keeps a node's Services down. */}}
        {{- if or .Values.dns.records .Values.dns.hosts .Values.dns.groups }}
        - name: dns-names
          configMap: {name: {{ include "edgeproxy.name" . }}-dns-names, optional: true}
        {{- end }}
        {{- with (.Values.dns.hostsFrom | default dict).configMap }}
        - name: dns-hosts
          configMap:
            name: {{ quote . }}
            optional: true
            items: [{key: {{ $.Values.dns.hostsFrom.key | default "hosts" | quote }}, path: hosts}]
        {{- end }}
{{- end }}
