"""What a rendezvous's TCP port holds when every place is taken. Run as a program, this is that server."""

import resource
import socket
import ssl
import sys
from contextlib import ExitStack

import uvloop

from edgeproxy.lab.network import Lab
from edgeproxy.lab.waiting import wait_for
from edgeproxy.runtime import tuning
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.site.wireguard.tls import frames
from edgeproxy.site.wireguard.tls.server import Limits, TlsServer
from perf import usage

_PORT, _KEY = 4795, "a public key"
_MESSAGE = b"\4\0\0\0".ljust(1400)
_LARGEST_HELLO = 131_396  # OpenSSL's limit.


def measure(results):
    """This process is the nodes and the strangers, and answers in WireGuard's place."""
    limits, (_, most) = Limits(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([frames.protocol_name(_KEY)])
    with Lab() as lab, lab.cloud.entered(), ExitStack() as stack:

        def connect():
            return stack.enter_context(socket.create_connection(("127.0.0.1", _PORT), 30))

        def add_node():
            node = stack.enter_context(context.wrap_socket(connect()))
            node.sendall(frames.pack(_MESSAGE))
            wireguard.sendto(*wireguard.recvfrom(2048))
            assert node.recv(2048) == frames.pack(_MESSAGE)

        wireguard = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        wireguard.bind(("127.0.0.1", _PORT))
        wireguard.settimeout(30)
        server = lab.cloud.start("server", sys.executable, "-m", __name__)
        wait_for(lambda: lab.cloud.run("ss", "-Hlnt"), "the server")
        add_node()
        empty = usage.resident_mib(server)
        for _ in range(limits.nodes - 2):
            add_node()
        results.add((with_nodes := usage.resident_mib(server)) - empty, "tls-port", "nodes")
        for _ in range(limits.on_trial - 1):
            connect().sendall(_unfinished_hello())
        for _ in range(limits.silent):
            connect()
        add_node()
        results.add(usage.resident_mib(server) - with_nodes, "tls-port", "strangers")


def _unfinished_hello():
    """It names the protocol, and stops one byte short of the most that OpenSSL will wait for."""
    message = (
        b"\1" + _LARGEST_HELLO.to_bytes(3) + frames.protocol_name(_KEY).encode().ljust(_LARGEST_HELLO - 1)
    )
    pieces = (message[start : start + 16384] for start in range(0, len(message), 16384))
    return b"".join(b"\x16\3\1" + len(each).to_bytes(2) + each for each in pieces)


if __name__ == "__main__":
    tuning.tune_process()
    uvloop.run(TlsServer(State(Config("cloud")), _PORT, _PORT, _KEY).run())
