"""Packet loss on a lab's links, by nftables, since not every kernel has netem."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgeproxy.lab.network import Host


@contextmanager
def lossy(host: Host, percent: int, towards: Host | None = None) -> Iterator[None]:
    """Drop that share of the frames in each direction, ARP too: all the host's, or those to one neighbour.

    The switch drops them, so the sender gets no error.
    """
    table, drop = f"bridge loss-{host.port}", f"numgen random mod 100 < {percent} drop;"
    if towards:
        table += f"-{towards.port}"
        ways = ((host.port, towards.port), (towards.port, host.port))
        hooks = {"forward": "".join(f"iifname {one} oifname {other} {drop}" for one, other in ways)}
    else:
        hooks = {"prerouting": f"iifname {host.port} {drop}", "postrouting": f"oifname {host.port} {drop}"}
    chains = (
        f"chain {hook} {{ type filter hook {hook} priority 0; {each} }};" for hook, each in hooks.items()
    )
    host.parent.nft(f"table {table} {{ {' '.join(chains)} }}")
    try:
        yield
    finally:
        host.parent.nft(f"delete table {table}")
