{{/* The agent's command line. */}}
{{- define "edgeproxy.args" -}}
{{- $args := list "run" "--probe-dir=/run/edgeproxy" }}
{{- with .Values }}

{{- if not .apiServers }}
{{- fail "set apiServers to an address that nodes can reach without kube-proxy or cluster DNS, as in --set 'apiServers={https://192.0.2.1:6443}', or use a file from daemonset/values" }}
{{- end }}
{{- if not (or .proxy.enabled .dns.enabled) }}
{{- fail "proxy.enabled and dns.enabled are both false, which leaves nothing to do" }}
{{- end }}

{{- $args = append $args (print "--platform=" .platform) }}
{{- range .apiServers }}{{ $args = append $args (print "--api-server=" .) }}{{ end }}
{{- if include "edgeproxy.usesToken" $ }}
{{- $account := "/var/run/secrets/kubernetes.io/serviceaccount" }}
{{- $args = concat $args (list (print "--token-file=" $account "/token") (print "--ca-file=" $account "/ca.crt")) }}
{{- end }}

{{- $args = append $args (print "--default-scope=" .scope.default) }}
{{- range .scope.groupLabels }}{{ $args = append $args (print "--group-label=" .) }}{{ end }}
{{- if .scope.nodeLocalOnly }}{{ $args = append $args "--node-local-only" }}{{ end }}

{{- with .proxy }}
{{- if not .enabled }}{{ $args = append $args "--no-proxy" }}{{ end }}
{{- $args = append $args (print "--backend=" .backend) }}
{{- $args = append $args (print "--manage=" .manage) }}
{{- $args = append $args (print "--edgemesh-filter=" .edgemeshFilter) }}
{{- $args = append $args (print "--pod-network=" .podNetwork) }}
{{- with .markMask }}{{ $args = append $args (print "--mark-mask=" .) }}{{ end }}
{{- with .clusterCIDRs }}{{ $args = append $args (print "--cluster-cidr=" (join "," .)) }}{{ end }}
{{- range .gatewayCIDRs }}{{ $args = append $args (print "--gateway-cidr=" .) }}{{ end }}
{{- with .gatewayLink }}{{ $args = append $args (print "--gateway-link=" .) }}{{ end }}
{{- if .localhostNodePorts }}{{ $args = append $args "--localhost-node-ports" }}{{ end }}
{{- end }}

{{- with include "edgeproxy.wireguard" $ }}
{{- if not (and $.Values.wireguard.rendezvous $.Values.proxy.enabled) }}
{{- fail "wireguard.mode needs proxy.enabled, and a node that all can reach, as in --set 'wireguard.rendezvous={cloud=192.0.2.1:4795}'" }}
{{- end }}
{{- $args = append $args (print "--wireguard=" .) }}
{{- range $.Values.wireguard.rendezvous }}{{ $args = append $args (print "--rendezvous=" .) }}{{ end }}
{{- end }}

{{- with .dns }}
{{- if not .enabled }}{{ $args = append $args "--no-dns" }}{{ end }}
{{- $args = append $args (print "--cluster-domain=" .clusterDomain) }}
{{- range .addresses }}{{ $args = append $args (print "--dns-address=" .) }}{{ end }}
{{- if not .kubeDNSTakeover }}{{ $args = append $args "--no-kube-dns-takeover" }}{{ end }}
{{- if .conntrack }}{{ $args = append $args "--dns-conntrack" }}{{ end }}
{{- with include "edgeproxy.dnsKernel" . }}{{ if ne . "auto" }}{{ $args = append $args (print "--dns-kernel=" .) }}{{ end }}{{ end }}
{{- if and (eq (include "edgeproxy.dnsKernel" .) "on") (or (not .enabled) .conntrack .logQueries) }}
{{- fail "dns.kernel=on needs dns.enabled, and cannot go with dns.conntrack or dns.logQueries" }}
{{- end }}
{{- range .upstreams }}{{ $args = append $args (print "--upstream=" .) }}{{ end }}
{{- range $suffix, $servers := .stubDomains }}
{{- $args = append $args (print "--stub-domain=" $suffix "=" (join "," $servers)) }}
{{- end }}
{{- if .logQueries }}{{ $args = append $args "--dns-log-queries" }}{{ end }}
{{- if (.hostsFrom | default dict).configMap }}{{ $args = append $args "--dns-hosts=/run/dns-hosts/hosts" }}{{ end }}
{{- if or .records .hosts .groups }}
{{- range list "all" "group.{group}" }}
{{- $args = append $args (print "--dns-hosts=/run/dns-names/" . ".hosts") }}
{{- $args = append $args (print "--dns-records=/run/dns-names/" . ".zone") }}
{{- end }}
{{- end }}
{{- with .resolvConf }}{{ $args = append $args (print "--resolv-conf=/run/resolver/" (base .)) }}{{ end }}
{{- end }}

{{- if .setSysctls }}{{ $args = append $args "--sysctl-dir=/run/sysctls" }}{{ end }}
{{- $args = append $args (print "--health-address=" .healthAddress) }}
{{- $args = append $args (print "--metrics-address=" .metricsAddress) }}
{{- $args = append $args (print "--log-format=" .logs.format) }}
{{- $args = append $args (print "--log-level=" .logs.level) }}
{{- toYaml (concat $args .extraArgs) }}
{{- end }}
{{- end }}

{{- /* The mode, or nothing if it is off. YAML reads a bare off as a boolean. */}}
{{- define "edgeproxy.wireguard" -}}
{{- with (.Values.wireguard | default dict).mode }}{{ if ne . "off" }}{{ . }}{{ end }}{{ end }}
{{- end }}

{{- /* Of the values under `dns`. YAML reads a bare on or off as a boolean. */}}
{{- define "edgeproxy.dnsKernel" -}}
{{- if kindIs "bool" .kernel }}{{ ternary "on" "off" .kernel }}{{ else }}{{ .kernel | default "auto" }}{{ end }}
{{- end }}
