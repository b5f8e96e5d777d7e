"""The choice of path to each WireGuard peer. No I/O: events and the time go in, and actions come out."""
