"""The other members of the group: whether each is alive, and which relay reaches it."""
