"""Keeps kube-dns's ClusterIP out of ARP on the LAN. Every call blocks.

Linux answers ARP for a local address on every link, and names it as the sender of a request when the packet
that waits is from that address. IPv6 does neither. The sysctls that would stop it belong to the node's owner.
"""

from collections.abc import Collection
from contextlib import closing, suppress
from typing import NamedTuple

from edgeproxy.cluster.records import family_of
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.iptables import tools
from edgeproxy.dataplane.nftables import requests
from edgeproxy.dataplane.nftables.library import Nft
from edgeproxy.host.facts import HostFacts, is_plain_name
from edgeproxy.runtime import programs

_NFPROTO_ARP, _TABLE = 3, "edgeproxy"
_CHAINS = {"INPUT": "EDGEPROXY-INPUT", "OUTPUT": "EDGEPROXY-OUTPUT"}
_TIMEOUT_SECONDS = 30


class Hidden(NamedTuple):
    """The addresses to keep out of ARP, and the links on which to do so."""

    addresses: tuple[str, ...] = ()
    links: tuple[str, ...] = ()  # A name may end in `*`.
    senders: tuple[tuple[str, str], ...] = ()  # A link, and the address that its requests should name.


def to_hide(
    addresses: tuple[str, ...], outside: tuple[str, ...], facts: HostFacts, own: Collection[str]
) -> Hidden:
    if not addresses:
        return Hidden()
    senders = []  # Each outside link names the Node's address if it has that, and else its first.
    for each in facts.links:
        candidates = [address for address in each.addresses if family_of(address) == 4]
        if candidates and each.name in outside and is_plain_name(each.name):
            senders.append((each.name, min(candidates, key=lambda address: address not in own)))
    return Hidden(addresses, tuple(each for each in outside if each != "*"), tuple(senders))


def write(hidden: Hidden) -> None:
    """iptables sees no ARP, so this uses nftables under every back end, or else arptables."""
    if not hidden.addresses:
        remove()
        return
    try:
        with closing(Nft()) as nft:  # This is rare, and an open context holds 0.6 MiB.
            try:
                nft.change(f"arp {_TABLE}", _nft_script(hidden))
            except BackendError:  # In a user namespace, rules may not rewrite packets.
                nft.change(f"arp {_TABLE}", _nft_script(hidden._replace(senders=())))
    except BackendError as error:
        try:
            _write_arptables(hidden)
        except BackendError as other:
            raise BackendError(f"nftables: {error}; arptables: {other}") from other


def remove() -> list[str]:
    """Say what was there."""
    removed = []
    with suppress(BackendError):
        removed += [f"nftables table arp {_TABLE}"] * requests.delete_table(_NFPROTO_ARP, _TABLE)
    with suppress(BackendError, OSError), open("/proc/net/arp_tables_names") as loaded:  # noqa: PTH123
        for built_in, chain in _CHAINS.items() if loaded.read() else ():
            for command in (("-D", built_in, "-j", chain), ("-F", chain), ("-X", chain)):
                _arptables(*command)
            removed.append(f"arptables chain {chain}")
    return removed


def _write_arptables(hidden: Hidden) -> None:
    for built_in, chain in _CHAINS.items():
        with suppress(BackendError):  # It exists.
            _arptables("-N", chain)
        _arptables("-F", chain)
        if chain not in _arptables("-L", built_in, "-n"):
            _arptables("-I", built_in, "-j", chain)
    for address in hidden.addresses:
        for link in hidden.links:
            match = ("-i", link.replace("*", "+"), "--opcode", "1", "-d", address)
            _arptables("-A", _CHAINS["INPUT"], *match, "-j", "DROP")
        for link, sender in hidden.senders:
            match = ("-o", link, "--opcode", "1", "-s", address)
            _arptables("-A", _CHAINS["OUTPUT"], *match, "-j", "mangle", "--mangle-ip-s", sender)


def _nft_script(hidden: Hidden) -> str:
    table, request = f"arp {_TABLE}", "arp operation request"
    lines = [f"flush table {table}"]
    lines += [
        f"add chain {table} {hook} {{ type filter hook {hook} priority 0; }}" for hook in ("input", "output")
    ]
    for address in hidden.addresses:
        lines += [
            f'add rule {table} input arp daddr ip {address} {request} iifname "{link}" drop'
            for link in hidden.links
        ]
        lines += [
            f'add rule {table} output arp saddr ip {address} {request} oifname "{link}"'
            f" arp saddr ip set {sender}"
            for link, sender in hidden.senders
        ]
    return "\n".join(lines) + "\n"


def _arptables(*arguments: str) -> str:
    if not (program := programs.find("arptables-legacy")):
        raise BackendError("arptables-legacy is missing: install the package arptables")
    return tools.run([program, *arguments], seconds=_TIMEOUT_SECONDS)
