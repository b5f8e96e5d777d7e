"""The addresses on which this node answers DNS. The listeners and the packet rules must agree on them."""

from edgeproxy.cluster.store import Store

KUBE_DNS = ("kube-system", "kube-dns")
DNS_PORT = 53


def dns_addresses(store: Store, configured: tuple[str, ...], kube_dns_takeover: bool) -> tuple[str, ...]:
    kube_dns = store.services.get(KUBE_DNS) if kube_dns_takeover and store.synced else None
    return tuple(dict.fromkeys(configured + (kube_dns.cluster_ips if kube_dns else ())))
