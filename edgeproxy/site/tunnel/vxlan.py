"""The tunnel's two links. Every call blocks."""

import errno
import socket
import struct
from contextlib import suppress
from pathlib import Path

from edgeproxy.cluster.records import family_of
from edgeproxy.dataplane.model import HOP_PORT
from edgeproxy.host.links import delete_link
from edgeproxy.host.netlink import CREATE, FILTER, LINK, QDISC, Netlink, pack, text, u32, unpack
from edgeproxy.site.ip import packed
from edgeproxy.site.tunnel.layout import Layout

# linux/if_link.h
_LINK_HEADER = struct.Struct("xxxxIII")  # Index, flags, the flags to change.
_MAC, _NAME, _MTU, _INFO, _PER_FAMILY = 1, 3, 4, 18, 26
_INFO_KIND, _INFO_DATA = 1, 2
_VNI, _LOCAL, _LEARNING, _PORT, _LOCAL6 = 1, 4, 7, 15, 17
_INET_CONF, _RP_FILTER, _SRC_VALID_MARK, _ADDRESS_GENERATION, _GENERATE_NONE = 1, 8, 24, 8, b"\1"
_UP = 1

# linux/pkt_sched.h, linux/pkt_cls.h and linux/tc_act/tc_mirred.h
_TC_HEADER = struct.Struct("xxxxIIII")  # Link, handle, parent, priority and protocol.
_INGRESS, _INGRESS_HANDLE = 0xFFFFFFF1, 0xFFFF0000
_TC_KIND, _TC_OPTIONS, _U32_SELECTOR, _U32_ACTIONS, _MIRRED_PARAMETERS = 1, 2, 5, 7, 2
_MATCH_ALL = struct.pack("BxB13x16x", 1, 1)  # A terminal selector with one key, whose mask is empty.
_STOLEN, _REDIRECT_TO_EGRESS, _ANY_PROTOCOL = 4, 1, socket.htons(3)

_SYSCTLS = Path("/proc/sys/net")


def index_of(name: str) -> int:
    try:
        return socket.if_nametoindex(name)
    except OSError:
        return 0


def keep(kernel: Netlink, name: str, vni: int, mac: bytes, layout: Layout) -> int:
    """Make the link, or mend it, and return its index. A link that is right is not touched."""
    fixed = {_VNI: u32(vni), _LEARNING: b"\0", _PORT: HOP_PORT.to_bytes(2)}
    six = family_of(layout.own.address) == 6
    local, source = _LOCAL6 if six else _LOCAL, packed(layout.source or ("::" if six else "0.0.0.0"))
    flags, attributes, settings = _read(kernel, name)
    if (
        any(settings.get(key) != value for key, value in fixed.items())
        or (_LOCAL if six else _LOCAL6) in settings
    ):
        delete_link(name)
        made = {_NAME: text(name), _MAC: mac, _MTU: u32(layout.mtu), _INFO: _info(fixed | {local: source})}
        kernel.new(LINK, _LINK_HEADER.pack(0, 0, 0) + pack(made), CREATE)
        with suppress(OSError):  # The host has no IPv6.
            _change_family(kernel, name, socket.AF_INET6, {_ADDRESS_GENERATION: _GENERATE_NONE})
        flags, attributes, settings = _read(kernel, name)
    if settings.get(local, bytes(len(source))) != source:
        _change(kernel, name, {_INFO: _info({local: source})})
    wrong = {key: value for key, value in ((_MAC, mac), (_MTU, u32(layout.mtu))) if attributes[key] != value}
    if wrong or not flags & _UP:
        _change(kernel, name, wrong, _UP)
    return index_of(name)


def relax_rp_filter(kernel: Netlink, name: str) -> None:
    """A reply comes in by the tunnel from an address that is routed elsewhere.

    The higher of the link's value and `all` counts, and 2 is loose. Even that needs some route to the
    source, which the reply's mark provides if it counts. /proc/sys is read-only in a pod.
    """
    for_all, own, by_mark = (
        int((_SYSCTLS / "ipv4/conf" / each).read_text())
        for each in ("all/rp_filter", f"{name}/rp_filter", f"{name}/src_valid_mark")
    )
    if own != (wanted := 2 if for_all else 0) or not by_mark:
        settings = {_RP_FILTER: u32(wanted), _SRC_VALID_MARK: u32(1)}
        _change_family(kernel, name, socket.AF_INET, {_INET_CONF: pack(settings)})


def has_ipv6(name: str) -> bool:
    switch = _SYSCTLS / f"ipv6/conf/{name}/disable_ipv6"
    return switch.exists() and not int(switch.read_text())


def reflect(kernel: Netlink, link: int) -> None:
    """Send every frame that comes in straight out again.

    A bridge could do it, but bridge netfilter would then track, translate and filter the frames.
    """
    filters = _TC_HEADER.pack(link, 0, _INGRESS_HANDLE, 1 << 16 | _ANY_PROTOCOL)
    redirect = struct.pack("8xi8xiI", _STOLEN, _REDIRECT_TO_EGRESS, link)
    if any(redirect[-8:] in each and b"mirred" in each for each in kernel.dump(FILTER, filters)):
        return
    with suppress(FileExistsError):
        ingress = _TC_HEADER.pack(link, _INGRESS_HANDLE, _INGRESS, 0)
        kernel.new(QDISC, ingress + pack({_TC_KIND: text("ingress")}), CREATE)
    action = pack({_TC_KIND: text("mirred"), _TC_OPTIONS: pack({_MIRRED_PARAMETERS: redirect})})
    options = pack({_U32_SELECTOR: _MATCH_ALL, _U32_ACTIONS: pack({1: action})})
    kernel.new(FILTER, filters + pack({_TC_KIND: text("u32"), _TC_OPTIONS: options}), CREATE)


def _read(kernel: Netlink, name: str) -> tuple[int, dict[int, bytes], dict[int, bytes]]:
    """The link's flags, attributes and VXLAN settings. All are empty if there is no such link."""
    try:
        body = kernel.get(LINK, _LINK_HEADER.pack(0, 0, 0) + pack({_NAME: text(name)}))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return 0, {}, {}
    attributes = unpack(body[_LINK_HEADER.size :])
    settings = unpack(unpack(attributes.get(_INFO, b"")).get(_INFO_DATA, b""))
    return _LINK_HEADER.unpack_from(body)[1], attributes, settings


def _info(settings: dict[int, bytes]) -> bytes:
    return pack({_INFO_KIND: text("vxlan"), _INFO_DATA: pack(settings)})


def _change(kernel: Netlink, name: str, attributes: dict[int, bytes], flags: int = 0) -> None:
    kernel.new(LINK, _LINK_HEADER.pack(index_of(name), flags, flags) + pack(attributes), 0)


def _change_family(kernel: Netlink, name: str, family: int, attributes: dict[int, bytes]) -> None:
    _change(kernel, name, {_PER_FAMILY: pack({family: pack(attributes)})})
