"""The name servers in a resolv.conf."""

import re
from contextlib import suppress
from ipaddress import ip_address

from edgeproxy.runtime.config import HostPort
from edgeproxy.scope.dns_addresses import DNS_PORT

MAX_FILE_SIZE = 1 << 16
MAX_SERVERS = 15  # As in CoreDNS.

_SERVER = re.compile(rb"^[ \t]*nameserver[ \t]+([0-9A-Fa-f.:]+(?:%[-\w.]{1,15})?)(?![^\s#;])", re.M)


def name_servers(content: bytes) -> tuple[HostPort, ...]:
    """Like libc, it passes over what it cannot read."""
    servers: dict[HostPort, None] = {}
    for text in _SERVER.findall(content):
        with suppress(ValueError):
            servers[str(ip_address(text.decode())), DNS_PORT] = None
    return tuple(servers)[:MAX_SERVERS]
