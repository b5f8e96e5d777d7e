"""Encrypted paths between sites. Imported only with --wireguard."""
