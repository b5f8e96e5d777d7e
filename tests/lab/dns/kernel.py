"""What the kernel lets the lab do."""


def may_rewrite_packets(node):
    """Recent kernels forbid it in a user namespace, where the lab runs for a user other than root."""
    return not node.attempt(
        "nft", "--check", "table ip trial { chain trial { udp dport set 1; }; }"
    ).returncode
