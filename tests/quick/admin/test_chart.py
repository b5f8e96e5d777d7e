"""What the chart renders. tests/lab/deploy gives it to a real API server, and runs it."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from edgeproxy import __version__
from edgeproxy.cli.hub import hub
from edgeproxy.cli.run import run

ROOT = Path(__file__).parents[3]
DAEMONSET = ROOT / "daemonset"
API = "apiServers={https://192.0.2.1:6443}"


def helm(*settings, files=()):
    options = [
        *(f"--values={DAEMONSET / 'values' / name}.yaml" for name in files),
        *(f"--set={s}" for s in settings),
    ]
    return subprocess.run(
        ["helm", "template", "edgeproxy", DAEMONSET / "chart", *options], capture_output=True, text=True
    )


def render(*settings, files=()):
    done = helm(*settings, files=files)
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout)}


def pod_of(objects):
    return objects["DaemonSet", "edgeproxy"]["spec"]["template"]["spec"]


def flags_of(objects):
    """As the agent reads them, less the files that exist only in a pod."""
    command, *arguments = pod_of(objects)["containers"][0]["args"]
    assert command == "run"
    return run.make_context("run", [each for each in arguments if "/var/run/secrets" not in each]).params


def test_the_plain_manifests_are_what_the_chart_renders(tmp_path):
    subprocess.run([DAEMONSET / "render.sh", tmp_path], check=True)
    for name in ("edgeproxy.yaml", "cleanup.yaml"):
        assert (tmp_path / name).read_text() == (DAEMONSET / name).read_text(), "run daemonset/render.sh"


def test_versions_agree():
    chart = yaml.safe_load((DAEMONSET / "chart/Chart.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert chart["appVersion"] == project["version"] == __version__


def test_the_pod_is_confined_and_can_surge():
    objects = render(API)
    (container,) = pod_of(objects)["containers"]
    security = container["securityContext"]
    assert security["capabilities"] == {
        "drop": ["ALL"],
        "add": ["BPF", "NET_ADMIN", "NET_BIND_SERVICE", "NET_RAW"],
    }
    assert security["readOnlyRootFilesystem"] and not security["privileged"]
    assert "ports" not in container
    assert objects["DaemonSet", "edgeproxy"]["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"] == 0
    rules = objects["ClusterRole", "edgeproxy"]["rules"]
    assert [rule["resources"] for rule in rules if set(rule["verbs"]) - {"list", "watch"}] == [["events"]]


@pytest.mark.parametrize(
    ("value", "flag", "has_bpf"),
    [
        ("kernel=off", "off", False),
        ("kernel=false", "off", False),
        ("kernel=true", "on", True),
        ("kernel=null", "auto", True),
        ("conntrack=true", "auto", False),
    ],
)
def test_the_pod_has_the_capability_bpf_only_where_it_is_of_use(value, flag, has_bpf):
    objects = render(f"{API},dns.{value}")
    added = pod_of(objects)["containers"][0]["securityContext"]["capabilities"]["add"]
    assert (flags_of(objects)["dns_kernel"], "BPF" in added) == (flag, has_bpf)


def test_the_charts_defaults_are_the_agents():
    chosen, defaults = flags_of(render(API)), run.make_context("run", []).params
    assert {name for name in chosen if chosen[name] != defaults[name]} == {
        "api_server",
        "probe_dir",
        "platform",
    }


def test_each_value_reaches_its_flag():
    flags = flags_of(
        render(
            "apiServers={https://192.0.2.1:6443,https://192.0.2.2:6443},platform=openyurt,extraArgs={--node-name=a1}",
            "scope.default=node,scope.groupLabels={site},scope.nodeLocalOnly=true",
            "proxy.backend=iptables,proxy.manage=scoped,proxy.edgemeshFilter=only-labelled,proxy.podNetwork=unrouted",
            "proxy.markMask=0xff000000",
            "proxy.gatewayLink=eth1,proxy.localhostNodePorts=true",
            "proxy.enabled=false,proxy.clusterCIDRs={10.0.0.0/8,fd00::/8},proxy.gatewayCIDRs={192.0.2.0/24}",
            "dns.clusterDomain=edge.test,dns.addresses={169.254.0.53},dns.kubeDNSTakeover=false,dns.conntrack=true",
            "dns.upstreams={192.0.2.53},dns.stubDomains.corp={192.0.2.54,192.0.2.55:5353},dns.resolvConf=/run/r/conf",
            "dns.records=a.test A 192.0.2.1,dns.logQueries=true,dns.kernel=off",
            "healthAddress=[::]:1,metricsAddress=0.0.0.0:2,logs.format=json,logs.level=debug",
        )
    )
    defaults = run.make_context("run", []).params
    untouched = {name for name in flags if flags[name] == defaults[name]}
    assert untouched == {
        "kubeconfig",
        "manifests",
        "token_file",
        "ca_file",
        "state_dir",
        "memory_limit",  # It comes from the pod's own limit, in a variable.
        "cni_results",
        "sysctl_dir",
        "no_dns",
        "standby",
        "standby_pod",
        "wireguard",  # It cannot go with --no-proxy, so it has a test of its own.
        "rendezvous",
    }
    assert flags["stub_domain"] == (("corp", (("192.0.2.54", 53), ("192.0.2.55", 5353))),)
    assert flags_of(render(API, "dns.enabled=false"))["no_dns"]


def test_wireguard_and_its_rendezvous_reach_their_flags_only_when_it_is_on():
    places = "wireguard.rendezvous={b=[2001:db8::1]:443,a=vpn.example:4795}"
    flags = flags_of(render(API, "wireguard.mode=all", places))
    assert flags["wireguard"] == "all"
    assert [each.host for each in flags["rendezvous"]] == ["2001:db8::1", "vpn.example"]
    for off in ("wireguard.mode=false", "wireguard.mode=off"):
        assert render(API, places, off) == render(API) == render(API, "wireguard=null")


def test_only_with_wireguard_does_the_pod_get_what_wireguard_go_needs():
    def mounts(*values):
        pod = pod_of(render(API, *values))
        volumes = {each.pop("name"): each for each in pod["volumes"]}
        return {each["mountPath"]: volumes[each["name"]] for each in pod["containers"][0]["volumeMounts"]}

    on, off = mounts("wireguard.mode=all", "wireguard.rendezvous={a=vpn.example:4795}"), mounts()
    assert on.keys() - off.keys() == {"/dev/net", "/run/wireguard"}
    assert on["/dev/net"] == {"hostPath": {"path": "/dev/net", "type": "DirectoryOrCreate"}}


def test_the_sites_names_reach_the_files_that_the_agent_is_told_to_read():
    objects = render("dns.records= A 192.0.2.1,dns.groups.east.hosts=192.0.2.2 b.test", files=["k3s"])
    pod, flags = pod_of(objects), flags_of(objects)
    volumes = {each["name"]: each.get("configMap") for each in pod["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in pod["containers"][0]["volumeMounts"]}
    node_hosts, *ours = (*flags["dns_hosts"], *flags["dns_records"])
    items = [{"key": "NodeHosts", "path": node_hosts.name}]
    assert mounted[str(node_hosts.parent)] == {"name": "coredns", "optional": True, "items": items}
    files = [objects["ConfigMap", mounted[str(path.parent)]["name"]]["data"] for path in ours]
    texts = [data[path.name.format(group="east")] for data, path in zip(files, ours, strict=True)]
    assert texts == ["", "192.0.2.2 b.test", " A 192.0.2.1", ""]


def test_the_nodes_sysctls_are_mounted_only_on_request_and_need_no_privilege():
    plain, tuning = (pod_of(render(API, f"setSysctls={value}")) for value in ("false", "true"))
    assert "sysctl" not in str(pod_of(render(API))) + str(plain)
    (container,) = tuning["containers"]
    assert {"name": "sysctls", "hostPath": {"path": "/proc/sys/net", "type": "Directory"}} in tuning[
        "volumes"
    ]
    assert {"name": "sysctls", "mountPath": "/run/sysctls"} in container["volumeMounts"]
    assert "--sysctl-dir=/run/sysctls" in container["args"]
    assert container["securityContext"] == plain["containers"][0]["securityContext"]


def test_kubeedge_sends_no_token_and_lets_cloudcore_read_slices():
    objects = render(files=["kubeedge"])
    assert pod_of(objects)["automountServiceAccountToken"] is False
    assert not any("token" in each for each in pod_of(objects)["containers"][0]["args"])
    assert objects["ClusterRole", "edgeproxy-cloudcore"]["rules"][0]["resources"] == ["endpointslices"]
    assert objects["ClusterRoleBinding", "edgeproxy-cloudcore"]["subjects"][0]["name"] == "cloudcore"


def test_the_prometheus_operator_gets_the_alerts_and_the_port():
    objects = render(
        API, "prometheusOperator.enabled=true,prometheusOperator.labels.release=p,metricsAddress=[::]:99"
    )
    rule = objects["PrometheusRule", "edgeproxy"]
    assert rule["spec"] == yaml.safe_load((DAEMONSET / "chart/alerts.yaml").read_text())
    assert rule["metadata"]["labels"]["release"] == "p"
    assert objects["Service", "edgeproxy-metrics"]["spec"]["ports"] == [{"name": "metrics", "port": 99}]
    assert not any("hub" in name for _, name in objects)


def test_grafanas_sidecar_gets_the_dashboard_as_it_is():
    assert ("ConfigMap", "edgeproxy-dashboard") not in render(API)
    found = render(API, "grafanaDashboard.enabled=true,grafanaDashboard.namespace=m")[
        "ConfigMap", "edgeproxy-dashboard"
    ]
    assert (found["metadata"]["namespace"], found["metadata"]["labels"]["grafana_dashboard"]) == ("m", "1")
    assert found["data"] == {"edgeproxy.json": (DAEMONSET / "chart/dashboard.json").read_text()}


def test_the_hub_is_probed_and_scraped_where_it_listens():
    objects = render(API, "hub.enabled=true,prometheusOperator.enabled=true,metricsAddress=[::]:99")
    pod = objects["Deployment", "edgeproxy-hub"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    flags = hub.make_context("hub", container["args"][1:]).params
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    probed = {ports[container[probe]["httpGet"]["port"]] for probe in ("livenessProbe", "readinessProbe")}
    assert probed == {flags["health_address"][1]}
    service, monitor = objects["Service", "edgeproxy-hub-metrics"], objects["ServiceMonitor", "edgeproxy-hub"]
    assert service["spec"]["ports"] == [{"name": "metrics", "port": flags["metrics_address"][1]}]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    rules = yaml.safe_load((DAEMONSET / "chart/alerts-hub.yaml").read_text())
    assert objects["PrometheusRule", "edgeproxy-hub"]["spec"] == rules


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ((), "set apiServers to an address"),
        (("apiServers={192.0.2.1:6443}",), "apiServers"),
        (("apiServers={http://127.0.0.1:10550,https://192.0.2.1}",), "mixes http and https"),
        ((API, "scope.default=gruop"), "default"),
        ((API, "proxy.backend=ipvs"), "backend"),
        ((API, "dns.upstream=192.0.2.53"), "upstream"),
        ((API, "dns.enabled=false,proxy.enabled=false"), "nothing to do"),
        ((API, "prometheusOperator.enabled=true"), "metricsAddress"),
    ],
)
def test_a_mistake_is_refused_before_it_reaches_a_node(settings, complaint):
    done = helm(*settings)
    assert done.returncode and complaint in done.stderr


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / "edgeproxy.service"
    installed = str(Path(sys.executable).parent)
    unit.write_text((DAEMONSET / unit.name).read_text().replace("/opt/edgeproxy/bin", installed))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr
