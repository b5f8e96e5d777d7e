"""What the members of a group tell each other of their own pods, which a reboot may have renumbered."""
