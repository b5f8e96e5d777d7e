"""A DNS client that shares no code with the server."""

import socket

from dnslib import RCODE, DNSRecord

from edgeproxy.lab.netns import Netns
from edgeproxy.lab.pace import scaled_for_reply

DNS_ADDRESS = "169.254.96.16"


def lookup(pod: Netns, service: str, tcp: bool = False, timeout: float = 5) -> str:
    """The sorted addresses of a Service in `default`, or why there are none. It sends the query once."""
    query = DNSRecord.question(f"{service}.default.svc.cluster.local").pack()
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
    answer = DNSRecord.parse(reply)
    return " ".join(sorted(str(record.rdata) for record in answer.rr)) or RCODE[answer.header.rcode]
