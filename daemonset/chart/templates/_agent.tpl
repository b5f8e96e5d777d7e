{{/* What the agent's container shares with the standby's. */}}
{{- define "edgeproxy.agentProcess" -}}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef: {fieldPath: spec.nodeName}
  - name: EDGEPROXY_MEMORY_LIMIT
    valueFrom:
      resourceFieldRef: {resource: limits.memory, divisor: 1Mi}
{{- $capabilities := list "NET_ADMIN" "NET_BIND_SERVICE" "NET_RAW" }}
{{- with .Values.dns }}
{{- if and .enabled (ne (include "edgeproxy.dnsKernel" .) "off") (not .conntrack) (not .logQueries) }}
{{- $capabilities = prepend $capabilities "BPF" }}
{{- end }}
{{- end }}
{{ include "edgeproxy.confined" $capabilities }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "edgeproxy.agentHostMounts" -}}
{{ include "edgeproxy.hostMounts" . }}
{{- if .Values.cniResults }}
- {name: cni-results, mountPath: /var/lib/cni/results, readOnly: true}
{{- end }}
{{- if .Values.setSysctls }}
- {name: sysctls, mountPath: /run/sysctls}
{{- end }}
{{- if .Values.dns.resolvConf }}
- {name: resolver, mountPath: /run/resolver, readOnly: true}
{{- end }}
{{- if include "edgeproxy.wireguard" . }}
- {name: tun, mountPath: /dev/net, readOnly: true}
- {name: wireguard-go, mountPath: /run/wireguard}
{{- end }}
{{- end }}

{{- define "edgeproxy.agentHostVolumes" -}}
{{ include "edgeproxy.hostVolumes" . }}
{{- with .Values.cniResults }}
- name: cni-results
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
{{- if .Values.setSysctls }}
- name: sysctls
  hostPath: {path: /proc/sys/net, type: Directory}
{{- end }}
{{- with .Values.dns.resolvConf }}
- name: resolver
  hostPath: {path: {{ dir . | quote }}, type: Directory}
{{- end }}
{{- if include "edgeproxy.wireguard" . }}
{{- /* For wireguard-go. It is the folder, so that the pod also starts on a node that has no tun device. */}}
- name: tun
  hostPath: {path: /dev/net, type: DirectoryOrCreate}
- name: wireguard-go
  emptyDir: {medium: Memory, sizeLimit: 1Mi}
{{- end }}
{{- end }}
