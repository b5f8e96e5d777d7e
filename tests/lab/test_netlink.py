import asyncio

import uvloop

from edgeproxy.host import links, netlink
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.lab.pace import scaled
from edgeproxy.runtime.tasks import Wakeup


def test_a_dump_that_the_kernel_marks_as_interrupted_is_read_again(lab, monkeypatch):
    """A deletion between two datagrams shifts the kernel's place in its list, and so skips an address."""
    node = lab.site("shop").node("a1")
    addresses = [f"198.18.{number // 250}.{number % 250 + 1}" for number in range(2000)]
    node.ip(*(f"address add {each}/32 dev eth0" for each in addresses))
    receive, datagrams = netlink.receive, []

    def deleting_once(sock):
        datagrams.append(sock)
        if len(datagrams) == 2:
            node.ip(f"address delete {addresses[0]}/32 dev eth0")
        return receive(sock)

    monkeypatch.setattr(netlink, "receive", deleting_once)
    with node.entered():
        found = {each.address for each in links.read_addresses()}
    assert found & set(addresses) == set(addresses[1:])


def test_the_monitor_goes_on_after_more_events_than_its_socket_holds(lab):
    """As when a VPN adds its routes while the agent is busy."""
    node = lab.site("shop").node("a1")

    async def scenario():
        monitor, changed = HostMonitor(), Wakeup()
        monitor.observers.append(changed)
        running = asyncio.create_task(monitor.run())
        await changed.wait()
        node.ip(*(f"route add blackhole 198.18.{each // 250}.{each % 250}" for each in range(20_000)))
        for address in ("192.0.2.1", "192.0.2.2", "192.0.2.3"):
            node.ip(f"address add {address}/32 dev eth0")
            while address not in monitor.facts.addresses:
                assert await changed.wait(scaled(10)), address
        running.cancel()

    with node.entered():
        uvloop.run(scenario())
