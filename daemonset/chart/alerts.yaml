# Prometheus alert rules. docs/troubleshooting.md says what to do about each.
groups:
  - name: edgeproxy
    rules:
      - alert: EdgeproxyDown
        expr: up{job="edgeproxy"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped: its agent or its uplink is down."
      - alert: EdgeproxyNotReady
        expr: edgeproxy_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no cluster state, rules or DNS."
      - alert: EdgeproxyRulesStuck
        expr: edgeproxy_sync_pending_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Changes do not reach the kernel of {{ $labels.instance }}."
      - alert: EdgeproxyStateStale
        expr: edgeproxy_state_age_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not heard from the cluster for 15 minutes."
      - alert: EdgeproxyRulesKeepDrifting
        expr: increase(edgeproxy_drift_repairs_total[1h]) > 5
        labels: {severity: warning}
        annotations:
          summary: "Something on {{ $labels.instance }} keeps changing edgeproxy's rules."
      - alert: EdgeproxyProblem
        expr: edgeproxy_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reports {{ $labels.reason }}."
      # A Service that was never deployed to a group is not news, so these two end after a day.
      - alert: EdgeproxyServiceOutOfScope
        expr: >-
          edgeproxy_service_degraded{state="out-of-scope"}
          unless on (instance, name, state) edgeproxy_service_degraded offset 1d
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} has no endpoint in scope for {{ $labels.instance }}."
      - alert: EdgeproxyServiceFallingBack
        expr: >-
          edgeproxy_service_degraded{state="fallback"}
          unless on (instance, name, state) edgeproxy_service_degraded offset 1d
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} sends {{ $labels.name }} to a later tier."
      - alert: EdgeproxyDnsFailing
        expr: >-
          rate(edgeproxy_dns_failures_total[5m])
          > 0.1 * sum without (protocol) (rate(edgeproxy_dns_queries_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the DNS queries on {{ $labels.instance }} fail."
      - alert: EdgeproxyPeerDead
        expr: edgeproxy_peers{health="dead"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A node in the group of {{ $labels.instance }} does not answer."
      - alert: EdgeproxyRendezvousUnreachable
        expr: max without (reason) (edgeproxy_wireguard_rendezvous{path="none"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no path to the rendezvous {{ $labels.name }}."
      - alert: EdgeproxyWireGuardPeerUnreachable
        expr: edgeproxy_wireguard_peers{path="none"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no WireGuard path to {{ $value }} of its peers."
