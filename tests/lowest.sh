#!/bin/sh
# Tests edgeproxy with the lowest version of each library that pyproject.toml admits. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."

venv=build/lowest
lowest=$(.venv/bin/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"])' \
    | sed 's/>=/==/g')
tools=$(grep -E '^(dnspython|hypothesis|looptime|prometheus-client|pytest[a-z-]*)==' requirements-dev.txt)
[ -e $venv ] || .venv/bin/python -m venv $venv
$venv/bin/pip install --quiet $lowest $tools --editable .
$venv/bin/python -m compileall -q edgeproxy

# Between them, these use every library: the commands, the hub, the API client, DNS, conntrack and the tunnel.
[ $# -gt 0 ] || set -- -n 2 --dist loadgroup tests/quick \
    tests/lab/admin/test_reports.py tests/lab/hub/test_group_commands.py \
    tests/lab/sources/test_access.py tests/lab/dns/test_listeners.py \
    tests/lab/test_commands.py::test_a_wrong_flag_gets_one_line \
    tests/lab/services/test_beyond_kube_proxy.py::test_stale_udp_flows_are_cleared \
    tests/lab/site/test_paths.py::test_pods_with_one_address_reach_one_another
exec $venv/bin/pytest -q "$@"
