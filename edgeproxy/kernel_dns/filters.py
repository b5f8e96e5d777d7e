"""The tc filters that run the program on pods' links. Every call blocks."""

import errno
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress

from edgeproxy.host import tc
from edgeproxy.host.netlink import Netlink, text, u32

NAME = "edgeproxy-dns"  # With a suffix for each load, it tells this agent's filters from an earlier one's.
# Later than the priorities that tc and network plugins choose: their filters see every packet first.
_PRIORITY = 0xED9E
# The handle records whether the link's qdisc is ours, and so should go with the filter.
_ON_THEIR_QDISC, _ON_OUR_QDISC = 1, 2
_BPF_FD, _BPF_NAME, _BPF_FLAGS, _DIRECT_ACTION = 6, 7, 8, 1  # linux/pkt_cls.h


def attach(links: Iterable[int], program: int, name: str) -> dict[int, OSError]:
    """Put the program where it is not yet. Another agent's is replaced in one step. Return the failures."""
    failures = {}
    options = {_BPF_FD: u32(program), _BPF_NAME: text(name), _BPF_FLAGS: u32(_DIRECT_ACTION)}
    with Netlink() as kernel:
        for link in links:
            try:
                place, found = _find(kernel, link)
                if text(name) not in found:
                    if place is None:
                        handle = _ON_OUR_QDISC if tc.add_qdisc(kernel, link, "clsact") else _ON_THEIR_QDISC
                        place = tc.Filter(link, tc.INGRESS, _PRIORITY, handle)
                    place.write(kernel, "bpf", options)
            except OSError as error:
                if error.errno != errno.ENODEV:  # Its pod has just gone.
                    failures[link] = error
    return failures


def detach(links: Collection[int]) -> list[int]:
    """Remove any agent's program, and say which links had one."""
    removed = []
    with Netlink() as kernel:
        for link in links:
            with suppress(OSError):  # The link has gone, or this kernel has no tc.
                if place := _find(kernel, link)[0]:
                    place.delete(kernel)
                    removed.append(link)
                    if place.handle == _ON_OUR_QDISC:
                        tc.delete_qdisc_if_unused(kernel, link)
    return removed


def remove_all() -> list[str]:
    """Say what was there."""
    names = dict(socket.if_nameindex())
    return [f"tc filter {NAME} on {names[link]}" for link in detach(names)]


def _find(kernel: Netlink, link: int) -> tuple[tc.Filter | None, bytes]:
    """Our filter's place, and the kernel's description of it."""
    for found in tc.Filter(link, tc.INGRESS, _PRIORITY).read(kernel):
        if NAME.encode() in found:
            return tc.Filter(link, tc.INGRESS, _PRIORITY, tc.handle_of(found)), found
    return None, b""
