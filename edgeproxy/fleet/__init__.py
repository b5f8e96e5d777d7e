"""Asking every agent from a laptop, for `status --all-nodes` and `doctor --all-nodes`."""
