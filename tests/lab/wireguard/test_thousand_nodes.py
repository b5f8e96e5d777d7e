"""One rendezvous with a thousand nodes' keys, handshakes and echoes.

A thousand devices would not fit in a test machine. So one real wireguard-go takes each node's key in turn, at
three times the rate at which so many nodes rekey, and sends as many echoes as they would.
"""

import os
import socket
import subprocess
import time
from base64 import b64encode
from pathlib import Path

import pytest

from edgeproxy.lab.pace import scaled
from edgeproxy.lab.waiting import wait_for
from edgeproxy.site.wireguard import device, routes
from edgeproxy.site.wireguard.identity import Identity, numbers_for
from edgeproxy.site.wireguard.paths import packets
from edgeproxy.site.wireguard.paths.actions import Write
from edgeproxy.site.wireguard.publication import metadata_for, publication_for
from tests.lab.wireguard.keys import identity_of
from tests.lab.wireguard.sites import Sites, wireguard_go_of, wireguard_of
from tests.lab.wireguard.world import PORT

NODES, A_SECOND, ECHOES_EACH = 1000, 25, 7


def made_up_nodes():
    """By their private keys."""
    names = {numbers_for(name := f"shop-{n}")[0]: name for n in range(NODES + 10)}
    for number, name in list(names.items())[:NODES]:
        private = os.urandom(32)
        public = subprocess.check_output(["wg", "pubkey"], input=b64encode(private)).decode().strip()
        yield private, Identity(name, number, public)


def manifest_of(node):
    metadata = metadata_for(publication_for(node, None)) | {"name": node.node}
    metadata["labels"]["edgeproxy.io/group"] = node.node
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata}


def usage(pid):
    """CPU seconds and MiB."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(fields[21]) / 256


@pytest.mark.long
@pytest.mark.timeout(600)
def test_one_rendezvous_serves_a_thousand_nodes(lab):
    sites, nodes = Sites(lab), dict(made_up_nodes())
    cloud, a, b = sites.cloud, *(sites.behind_nat(name, random_ports=True) for name in "ab")
    sites.source.apply(*map(manifest_of, nodes.values()))
    sites.serve(b)
    sites.start()
    sites.wait_until_introduced(a, b)
    wait_for(
        lambda: len(wireguard_of(cloud).peers) == NODES + 2, "the rendezvous to know every node", 30, 0.5
    )

    crowd, rendezvous = sites.public.node("crowd"), identity_of(cloud)
    crowd.state_dir.mkdir(exist_ok=True)
    entry = Write(rendezvous.public_key, (cloud.ip4, PORT), (f"{rendezvous.end}/32",), afresh=True)
    with crowd.entered():
        wireguard = device.open_device(crowd.state_dir, os.urandom(32), PORT)
    routed = (f"route add local {node.end} dev lo" for node in nodes.values())
    crowd.ip(f"route add {rendezvous.end} dev {routes.WIREGUARD_LINK}", *routed)
    pids = {"agent": sites.agents[cloud].pid, "wireguard-go": wireguard_go_of(cloud)}
    before, began = {name: usage(pid)[0] for name, pid in pids.items()}, time.monotonic()
    try:
        for turn, (private, node) in enumerate(nodes.items()):
            time.sleep(max(0, began + turn / A_SECOND - time.monotonic()))
            wireguard.configure(private, PORT)
            wireguard.write([entry])
            with crowd.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as echoes:
                echoes.bind((node.end, 0))
                echoes.settimeout(scaled(10))
                for _ in range(ECHOES_EACH):
                    echoes.sendto(packets.echo(0), (rendezvous.end, 0))
                    assert packets.is_answer(echoes.recv(100))
    finally:
        wireguard.close()
        with crowd.entered():
            device.remove(crowd.state_dir)
    seconds = time.monotonic() - began
    for name, pid in pids.items():
        cpu, memory = usage(pid)
        print(f"{name}: {(cpu - before[name]) / seconds:.1%} of a core for {seconds:.0f} s, {memory:.0f} MiB")

    with sites.flow(a, b) as flow:
        assert sites.answers(flow, b) < scaled(1)
    assert {peer.name for peer in wireguard_of(a).peers} == {"b", "cloud"}
