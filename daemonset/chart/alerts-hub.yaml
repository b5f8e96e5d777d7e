# Prometheus alert rules for a cluster that runs the hub. docs/troubleshooting.md says what to do about each.
groups:
  - name: edgeproxy-hub
    rules:
      - alert: EdgeproxyHubDown
        expr: absent(edgeproxy_hub_leading == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica of the hub leads, so nothing that it writes is kept up to date."
      - alert: EdgeproxyHubBehind
        expr: edgeproxy_hub_pending_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The hub's {{ $labels.controller }} controller cannot finish its work."
      - alert: EdgeproxyHubProblem
        expr: edgeproxy_hub_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The hub {{ $labels.instance }} reports {{ $labels.reason }}."
