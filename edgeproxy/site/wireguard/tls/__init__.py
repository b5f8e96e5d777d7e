"""WireGuard's datagrams over TLS, between a rendezvous and a node whose site blocks UDP.

    WireGuard ─UDP, loopback─ client ══ TLS, to the rendezvous's port ══ server ─UDP, loopback─ WireGuard

TLS is only a wrapper that firewalls let through. WireGuard authenticates both ends and encrypts, as on UDP.
"""
