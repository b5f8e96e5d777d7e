"""The node's WireGuard device: the kernel's where there is one, and otherwise wireguard-go's. Calls block.

Either outlives the agent that made it, and the next agent goes on with its entries and their sessions.
"""

import errno
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, Protocol

from edgeproxy.dataplane.model import WIREGUARD_LINK
from edgeproxy.host.links import delete_link
from edgeproxy.host.netlink import CREATE, LINK, Netlink
from edgeproxy.host.rtnetlink import decode, encode
from edgeproxy.runtime.config import Config
from edgeproxy.site.wireguard import routes, userspace
from edgeproxy.site.wireguard.kernel import KernelDevice
from edgeproxy.site.wireguard.paths.actions import NODE_PORT, Reading, Remove, Write
from edgeproxy.site.wireguard.userspace import DeviceError, UserspaceDevice

PORT_TAKEN = "WireGuardPortTaken"


class Device(Protocol):
    """Its calls raise OSError."""

    @property
    def kind(self) -> Literal["kernel", "wireguard-go"]: ...

    @property
    def lifeline(self) -> int | None:
        """A descriptor that becomes readable when the device dies."""

    def configure(self, private_key: bytes, port: int) -> None: ...

    def read(self) -> dict[str, Reading]:
        """By public key."""

    def write(self, changes: Sequence[Write | Remove]) -> None: ...

    def close(self) -> None:
        """The device goes on."""


def port_of(config: Config) -> int:
    """The UDP port on which this node's WireGuard listens."""
    return next(
        (each.port for each in config.wireguard.rendezvous if each.node == config.node_name), NODE_PORT
    )


def open_device(state_dir: Path, private_key: bytes, port: int) -> Device:
    """Raises OSError, or DeviceError where the remedy is known."""
    kind = _kind_of_link()
    if kind not in (None, "wireguard", "tun"):
        delete_link(WIREGUARD_LINK)
    in_kernel = kind == "wireguard" or (kind != "tun" and _make_in_kernel())
    device: Device = KernelDevice() if in_kernel else UserspaceDevice(state_dir)
    try:
        device.configure(private_key, port)
        routes.bring_up()
    except OSError as error:
        device.close()
        if error.errno == errno.EADDRINUSE:
            raise DeviceError(PORT_TAKEN, f"another program has UDP port {port}: stop it") from error
        raise
    return device


def remove(state_dir: Path) -> list[str]:
    """Return what was there, for people. wireguard-go ends when its link goes."""
    found = delete_link(WIREGUARD_LINK) | routes.remove()
    with suppress(OSError):
        (state_dir / userspace.SOCKET_NAME).unlink()
    return [f"link {WIREGUARD_LINK}, with its routes"] * found


def _kind_of_link() -> str | None:
    with Netlink() as kernel:
        try:
            link = decode(LINK, kernel.get(LINK, encode(LINK, ifname=WIREGUARD_LINK)))
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
            return None
    return str(link.get(("linkinfo", "kind")))


def _make_in_kernel() -> bool:
    with Netlink() as kernel:
        try:
            kernel.new(
                LINK, encode(LINK, ifname=WIREGUARD_LINK, linkinfo={"IFLA_INFO_KIND": "wireguard"}), CREATE
            )
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            return False
    return True
