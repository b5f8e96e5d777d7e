"""The agent while the disk of its state folder hangs, and after that disk was full."""

import time

from edgeproxy.lab import objects
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import Lab
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.sources.cache.file import CacheFile, Header
from perf import workload
from tests.lab.disks import SmallDisk


def measure(results):
    with Lab() as lab:
        node, manifests = lab.site("shop").node("here"), ManifestFolder(lab.folder / "manifests")
        client, cache = node.pod("client"), CacheFile(node.state_dir / "cache.db")

        def add(number):
            manifests.apply(workload.service(number))
            wait_equal(lambda: lookup(client, f"svc-{number}", timeout=0.2), workload.cluster_ip(number))

        def wait_cached(number):
            def names():
                found = cache.read(Header(node.name, frozenset(), 0))
                return {record.name for record in found[1]} if found else ()

            wait_for(lambda: f"svc-{number}" in names(), "the cache", every=0.1)

        with SmallDisk(node.state_dir) as disk:
            manifests.apply(objects.node(node, "shop"))
            agent = node.start_agent(*manifests.agent_flags)
            add(1)
            wait_cached(1)
            with disk.hanging():
                add(2)
                slowest, deadline = 0, time.monotonic() + 30
                while "slow disk" not in agent.output():
                    began = time.monotonic()
                    if lookup(client, "svc-2", timeout=1) != workload.cluster_ip(2) or began > deadline:
                        raise RuntimeError(f"a query is lost, or the hang is not reported:\n{agent.output()}")
                    slowest = max(slowest, time.monotonic() - began)
                    time.sleep(0.01)
            results.add(slowest, "disk-hang")
            wait_cached(2)
            disk.fill()
            add(3)
            wait_for(lambda: "disk is full" in agent.output(), "the report")
            disk.make_room()
            began = time.monotonic()
            wait_cached(3)
            results.add(time.monotonic() - began, "disk-room")
