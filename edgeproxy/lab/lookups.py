"""A DNS client that shares no code with the server, and needs no library."""

import socket
import struct

from edgeproxy.lab.netns import Netns
from edgeproxy.lab.pace import scaled_for_reply

DNS_ADDRESS = "169.254.96.16"

_RCODES = {0: "NOERROR", 2: "SERVFAIL", 3: "NXDOMAIN", 5: "REFUSED"}
_A_RECORD_BYTES = 14  # After its name.


def lookup(pod: Netns, service: str, tcp: bool = False, timeout: float = 5) -> str:
    """The sorted addresses of a Service in `default`, or why there are none. It sends the query once."""
    labels = f"{service}.default.svc.cluster.local.".encode().split(b".")
    name = b"".join(bytes([len(label)]) + label for label in labels)
    query = struct.pack("!6H", 1, 0x0100, 1, 0, 0, 0) + name + struct.pack("!HH", 1, 1)
    try:
        with pod.socket(socket.AF_INET, socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM) as server:
            server.settimeout(scaled_for_reply(timeout))
            server.connect((DNS_ADDRESS, 53))
            server.sendall(len(query).to_bytes(2) + query if tcp else query)
            reply = server.recv(4096)[2 if tcp else 0 :]
    except OSError as error:
        return type(error).__name__
    if not reply:
        return "closed"
    size = _A_RECORD_BYTES + (len(name) if reply.startswith(name, len(query)) else 2)  # Or a pointer.
    ends = (len(query) + size * (index + 1) for index in range(int.from_bytes(reply[6:8])))
    addresses = sorted(socket.inet_ntoa(reply[end - 4 : end]) for end in ends)
    return " ".join(addresses) or _RCODES.get(reply[3] & 15, "error")
