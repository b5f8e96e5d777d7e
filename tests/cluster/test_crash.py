"""The agent's process is killed under a real kubelet."""

import time

from edgeproxy.lab.lookups import DNS_ADDRESS, lookup
from edgeproxy.lab.pace import scaled
from edgeproxy.lab.waiting import wait_equal
from tests.cluster.cluster import AGENTS, restarts
from tests.lab.admin.operating import resolve


def test_dns_is_back_within_two_seconds_of_each_kill(cluster, reader):
    reader.type("kubectl label node a1 apps.kubeedge.io/belonging-to=shop")
    reader.type(
        "helm install edgeproxy daemonset/chart -n kube-system --set apiServers={$API_SERVER}"
        " --set 'nodeSelector.kubernetes\\.io/hostname=a1,dns.groups.shop.records=till.shop A 192.0.2.9'"
    )
    machine = cluster.machines["a1"]

    def answers():
        over_tcp = lookup(machine.node, "kubernetes", tcp=True, timeout=0.1)  # Only the process answers TCP.
        return over_tcp, *(
            resolve(machine.node, name, DNS_ADDRESS, timeout=0.1) for name in ("till.shop", "example.com")
        )

    expected = ("10.96.0.1", ["192.0.2.9"], ["192.0.2.1"])
    wait_equal(answers, expected, 90)
    agent = cluster.until(
        lambda: [pod for pod in cluster.pods(AGENTS) if pod["status"]["phase"] == "Running"], "the pod"
    )[0]
    for number in range(5):
        script = "kill -KILL $(cat /proc/1/task/1/children)"
        killed_at = time.monotonic()  # A little early: the command has yet to start.
        machine.task(f"exec --exec-id=kill{number}", agent, "sh", "-c", script)
        wait_equal(answers, expected)
        print(f"DNS was back after {(gap := time.monotonic() - killed_at):.2f} s")
        assert gap < scaled(2)
    log = cluster.api.kubectl("logs", "--namespace=kube-system", agent["metadata"]["name"])
    assert (log.count("died of SIGKILL"), restarts(cluster.agent_on("a1"))) == (5, 0)
