"""Cluster DNS, answered on the node.

    udp, tcp ─> packed ─> responder ─> zone (services, reverse)
                              └──────> forwarder ─> cache, upstreams ─> exchange

`message`, `decode`, `encode`, `zone`, `services`, `reverse`, `packed` and `cache` do no I/O.
"""
