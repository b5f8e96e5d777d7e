"""This machine: its links, addresses and kernel settings."""
