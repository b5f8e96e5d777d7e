"""The addresses on which this node answers DNS. The listeners and the packet rules must agree on them."""

from edgeproxy.cluster.store import StoreReader

KUBE_DNS = ("kube-system", "kube-dns")
DNS_PORT = 53
# Where the agent listens so that port 53 stays free for others. The packet rules lead there. IANA has not
# assigned it, and only a privileged program can take it while the agent restarts.
SPARE_DNS_PORT = 253
# The socket priority of our UDP listeners. The kernel's DNS program answers nothing for a listener that lacks
# it, such as an earlier release's, whose agent would not keep the program's maps up to date.
KNOWS_KERNEL_DNS = 0xED9E0000

# The query with which the agent checks a pod's path to it, and the reply, both without their ID. It asks for
# TXT in class CH, and no other server would give this reply.
_CHECK_QUESTION = b"\0\1" + bytes(6) + b"\x09edgeproxy\0" + b"\0\x10\0\3"
CHECK_QUERY, CHECK_REPLY = b"\0\0" + _CHECK_QUESTION, b"\x84\x80" + _CHECK_QUESTION


def dns_addresses(
    store: StoreReader, configured: tuple[str, ...], kube_dns_takeover: bool
) -> tuple[str, ...]:
    kube_dns = store.services.get(KUBE_DNS) if kube_dns_takeover and store.synced else None
    return tuple(dict.fromkeys(configured + (kube_dns.cluster_ips if kube_dns else ())))
