"""A floating address for each group. keepalived elects the holder, and the agent holds the address."""
