{{/* The kubelet's folder of static pods, or nothing if the standby is off. */}}
{{- define "edgeproxy.standbyFolder" -}}
{{- with .Values.standby }}{{ if .enabled }}{{ .staticPodPath | default "/etc/kubernetes/manifests" }}{{ end }}{{ end }}
{{- end }}

{{- define "edgeproxy.standbyVolume" -}}
- name: manifests
  hostPath: {path: {{ include "edgeproxy.standbyFolder" . | quote }}, type: DirectoryOrCreate}
{{- end }}

{{/* A container that runs standby-pod.sh, up to its mounts. Takes the root and the script's argument. */}}
{{- define "edgeproxy.standbyKeeper" -}}
{{- $root := first . -}}
name: standby-{{ last . }}
image: {{ include "edgeproxy.image" $root }}
imagePullPolicy: IfNotPresent
command: [/bin/sh, /opt/edgeproxy/standby-pod.sh, {{ last . }}]
{{ include "edgeproxy.confined" list }}
resources:
  requests: {cpu: 1m, memory: 2Mi}
  limits: {memory: 32Mi}
volumeMounts:
  - {name: manifests, mountPath: /run/manifests}
  - {name: state, mountPath: /var/lib/edgeproxy, readOnly: {{ eq (last .) "install" }}}
{{- end }}

{{/* The static pod, as one line of JSON. */}}
{{- define "edgeproxy.standbyManifest" -}}
{{- $pod := include "edgeproxy.standbyPod" . | fromYaml }}
{{- with $pod.Error }}{{ fail . }}{{ end }}
{{- toJson $pod }}
{{- end }}

{{- define "edgeproxy.standbyDigest" -}}
{{ include "edgeproxy.standbyManifest" . | sha256sum | trunc 16 }}
{{- end }}

{{/*
It must start with no API server and no registry. So it names no ServiceAccount, ConfigMap or Secret, and no
node labels, which an offline kubelet does not know. Its image is that of the container that installs it.
*/}}
{{- define "edgeproxy.standbyPod" -}}
apiVersion: v1
kind: Pod
metadata:
  name: edgeproxy-standby
  namespace: {{ .Release.Namespace | quote }}
  labels:
    app.kubernetes.io/name: edgeproxy-standby
    {{- include "edgeproxy.labels" . | nindent 4 }}
  annotations:
    kubectl.kubernetes.io/default-container: standby
spec:
  hostNetwork: true
  dnsPolicy: Default
  enableServiceLinks: false
  priorityClassName: system-node-critical
  tolerations: [{operator: Exists}]
  securityContext: {{ .Values.podSecurityContext | default dict | toJson }}
  containers:
    - name: standby
      image: {{ include "edgeproxy.image" . }}
      imagePullPolicy: IfNotPresent
      args:
        - run
        - --standby
        {{- range include "edgeproxy.args" . | fromYamlArray | rest }}
        {{- if not (regexMatch "^--(probe-dir|api-server|token-file|ca-file|kubeconfig)=" .) }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
      {{- include "edgeproxy.agentProcess" . | nindent 6 }}
      {{- /* Awake, it uses what is reserved for the agent, which is not running then. */}}
      {{- $resources := .Values.resources | default dict }}
      resources:
        requests: {cpu: {{ ($resources.requests | default dict).cpu | default "25m" | quote }}, memory: 4Mi}
        limits: {{ $resources.limits | default dict | toJson }}
      volumeMounts:
        {{- include "edgeproxy.agentHostMounts" . | nindent 8 }}
    - {{ include "edgeproxy.standbyKeeper" (list . "remove") | indent 6 | trim }}
  volumes:
    {{- include "edgeproxy.agentHostVolumes" . | nindent 4 }}
    {{- include "edgeproxy.standbyVolume" . | nindent 4 }}
{{- end }}
