"""Sends packets through this node's firewall as if a pod had sent them, and sees what comes of them."""
