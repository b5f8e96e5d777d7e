"""Fills a node's connection tracker."""

import socket
from contextlib import suppress
from pathlib import Path

from edgeproxy.lab.network import POD_PORT

MANY = 30_000


def start_flows(client, address, port, count=MANY, kind=socket.SOCK_DGRAM):
    """One packet from each of that many source ports, which lie below the ones that the kernel picks."""
    with client.entered():
        for source in [each for each in range(2000, 2**15) if each != POD_PORT][:count]:
            with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind) as sock:
                sock.setblocking(False)
                sock.bind(("", source))
                with suppress(BlockingIOError):
                    sock.connect((address, port))
                    sock.send(b"?")


def flows_to(node, address, *options):
    family = "ipv6" if ":" in address else "ipv4"
    return node.run("conntrack", "-L", "-f", family, "-d", address, *options).count("\n")


def tracked(node):
    with node.entered():
        return int(Path("/proc/sys/net/netfilter/nf_conntrack_count").read_text())
