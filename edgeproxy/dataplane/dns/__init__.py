"""The kernel's part in DNS: the addresses, and whose queries to kube-dns this node answers itself."""
