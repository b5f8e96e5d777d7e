"""A floating address for each group. keepalived elects the holder, and the agent holds the address.

    Services, Nodes, links ─▶ plan ─▶ survey of the LANs ─▶ eligibility ─▶ holder ◀─▶ keepalived

`service.Gateways` is the only way in.
"""
