"""Gateway Services for a Group, and who holds their addresses."""

from pathlib import Path

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.waiting import wait_for
from tests.lab.site.group import links_of, site_of


def gateway(group, addresses, *pods, port=80, created="2026-01-01T00:00:00Z", **settings):
    annotations = {names.GATEWAY_ADDRESSES: addresses}
    settings = {"ports": objects.ports(port), **settings}
    settings |= {"type": "LoadBalancer", "loadBalancerClass": names.GATEWAY}
    service = group.service(*pods, annotations=annotations, **settings)
    service.manifest["metadata"]["creationTimestamp"] = created
    group.source.apply(service.manifest)
    vars(group).setdefault("made", []).append(service.manifest)
    return service


def keepaliveds(agent):
    tasks = Path(f"/proc/{agent.pid}/task").iterdir()
    children = [pid for task in tasks for pid in (task / "children").read_text().split()]
    return [int(pid) for pid in children if Path(f"/proc/{pid}/comm").read_text() == "keepalived\n"]


def link_with(node, address):
    """The name of the link on which the node's kernel answers for the address, if any."""
    for name, link in links_of(node).items():
        if any(each["local"] == address for each in link["addr_info"]):
            return name
    if ":" in address and (route := node.run("ip", "-6", "route", "show", "table", "local", address)):
        return route.split()[3]  # As in: anycast ADDRESS dev LINK
    return None


def holders(nodes, address):
    return [node for node in nodes if link_with(node, address)]


def one_holder(nodes, address):
    """Once all members agree on it."""

    def agreed():
        found = holders(nodes, address)
        told = {each.holder for node in nodes for each in site_of(node).gateways if each.address == address}
        return len(found) == 1 and told == {found[0].name} and found[0]

    return wait_for(agreed, f"one holder of {address}", 30, every=0.1)


def status_of_gateway(node, address):
    return next(
        ((each.state, each.reason) for each in site_of(node).gateways if each.address == address), None
    )
