"""The tunnel's links. Every call blocks."""

import errno
from contextlib import suppress
from pathlib import Path

from edgeproxy.cluster.records import family_of
from edgeproxy.host import tc
from edgeproxy.host.links import IFF_UP, delete_link, index_of, set_ipv4_options
from edgeproxy.host.netlink import CREATE, LINK, Netlink
from edgeproxy.host.rtnetlink import decode, encode
from edgeproxy.site.tunnel.layout import Layout

_RP_FILTER, _SRC_VALID_MARK = 8, 24  # linux/ip.h
_NO_LINK_LOCAL_ADDRESS = {"AF_INET6": {"IFLA_INET6_ADDR_GEN_MODE": 1}}
_SYSCTLS = Path("/proc/sys/net")


def keep(kernel: Netlink, name: str, vni: int, mac: bytes, layout: Layout) -> int:
    """Make the link, or mend it, and return its index. A link that is right is not touched."""

    def write(flag: int = 0, /, **values: object) -> None:
        kernel.new(LINK, encode(LINK, ifname=name, **values), flag)

    fixed = {"IFLA_VXLAN_ID": vni, "IFLA_VXLAN_LEARNING": 0, "IFLA_VXLAN_PORT": layout.port}
    local, other_family, any_address = "IFLA_VXLAN_LOCAL", "IFLA_VXLAN_LOCAL6", "0.0.0.0"
    if family_of(layout.own.address) == 6:
        local, other_family, any_address = other_family, local, "::"
    source, wanted = {local: layout.source or any_address}, {"address": mac.hex(":"), "mtu": layout.mtu}
    found = _read(kernel, name)
    if not fixed.items() <= found.items() or other_family in found:
        delete_link(name)
        write(CREATE, linkinfo=_info(fixed | source), **wanted)
        with suppress(OSError):  # The host has no IPv6.
            write(af_spec=_NO_LINK_LOCAL_ADDRESS)
        found = _read(kernel, name)
    if found.get(local, any_address) != source[local]:
        write(linkinfo=_info(source))
    wrong = {key: value for key, value in wanted.items() if found[key] != value}
    if wrong or not found["up"]:
        write(flags=IFF_UP, change=IFF_UP, **wrong)
    return index_of(name)


def relax_rp_filter(name: str) -> None:
    """A reply comes in by the tunnel from an address that is routed elsewhere.

    The higher of the link's value and `all` counts, and 2 is loose. Even that needs some route to the
    source, which the reply's mark provides under `src_valid_mark`.
    """
    for_all, own, by_mark = (
        int((_SYSCTLS / "ipv4/conf" / each).read_text())
        for each in ("all/rp_filter", f"{name}/rp_filter", f"{name}/src_valid_mark")
    )
    if own != (wanted := 2 if for_all else 0) or not by_mark:
        set_ipv4_options(index_of(name), {_RP_FILTER: wanted, _SRC_VALID_MARK: 1})


def has_ipv6(name: str) -> bool:
    switch = _SYSCTLS / f"ipv6/conf/{name}/disable_ipv6"
    return switch.exists() and not int(switch.read_text())


def reflect(kernel: Netlink, link: int) -> None:
    """Send every frame that comes in straight out again.

    A bridge could do it, but bridge netfilter would then track, translate and filter the frames.
    """
    incoming = tc.Filter(link, tc.INGRESS)
    if not incoming.redirects(kernel, tc.TO_EGRESS, link):
        tc.add_qdisc(kernel, link, "ingress")
        incoming.redirect(kernel, tc.TO_EGRESS, link)


def _read(kernel: Netlink, name: str) -> dict[str, object]:
    """The link's state and its VXLAN settings. It is empty if there is no such VXLAN link."""
    try:
        link = decode(LINK, kernel.get(LINK, encode(LINK, ifname=name)))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return {}
    if link.get(("linkinfo", "kind")) != "vxlan":
        return {}
    settings = {each[0]: each[1] for each in link.get(("linkinfo", "data"))["attrs"]}
    return settings | {"address": link.get("address"), "mtu": link.get("mtu"), "up": link["flags"] & IFF_UP}


def _info(settings: object) -> dict[str, object]:
    return {"IFLA_INFO_KIND": "vxlan", "IFLA_INFO_DATA": settings}
