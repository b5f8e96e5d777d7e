"""Cluster DNS, answered on the node.

    udp, tcp ─> packed ─> responder ─> zone (services, reverse, site_names <─ name_files)
                              └──────> forwarder ─> upstreams ─> exchange
                                          └─────> cache <─> saved_answers

A *body* is a DNS message without its two-byte ID. Queries and replies travel between the parts in that form,
so that one reply serves every client that sends the same question.
"""
