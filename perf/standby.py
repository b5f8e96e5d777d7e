"""What a standby costs while an agent runs, and how soon it serves once none does."""

import time

from edgeproxy.lab import objects
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import Lab
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.runtime.config import CACHE_FILE
from perf import usage, workload
from tests.lab.restarts import supervised
from tests.lab.services.world import start_ready


def measure(results):
    with Lab() as lab:
        node, manifests = lab.site("shop").node("here"), ManifestFolder(lab.folder / "manifests")
        manifests.apply(objects.node(node, "shop"), workload.service(1))
        agent = start_ready(node, *manifests.agent_flags, program=supervised.PROGRAM)
        standby = node.start_agent("--standby", program=supervised.PROGRAM)
        wait_for(
            lambda: "asleep" in standby.output() and (node.state_dir / CACHE_FILE).exists(), "the standby"
        )
        time.sleep(1)  # For its shell to start.
        for name, process in (("asleep", standby), ("agent", agent)):
            results.add(usage.resident_mib(process), "standby-resident", name)
            results.add(usage.resident_mib(process, "RssAnon:"), "standby-own", name)
        agent.kill()
        began = time.monotonic()
        wait_equal(lambda: lookup(node, "svc-1", tcp=True, timeout=0.1), workload.cluster_ip(1), 60)
        results.add(time.monotonic() - began, "standby-wakes")
