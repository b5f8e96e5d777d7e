"""The iptables back end, nft-based or legacy: a tree of chains, of which only changed ones are written."""
