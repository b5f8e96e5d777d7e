#!/bin/sh
# Renders the plain manifests from the chart, into this folder or the one given. It needs helm.
set -eu
here=$(dirname "$0")
into=${1:-$here}

render() {
    echo "# Made from the chart by render.sh: do not edit. docs/install.md says what to replace."
    helm template edgeproxy "$here/chart" --namespace kube-system --set "$1" | sed '/^# Source:/d; /^$/d'
}

render 'apiServers={https://api-server.invalid}' > "$into/edgeproxy.yaml"
render cleanup=true > "$into/cleanup.yaml"
