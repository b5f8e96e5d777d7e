"""The nftables back end: a fixed rule set, with all state in map elements."""
