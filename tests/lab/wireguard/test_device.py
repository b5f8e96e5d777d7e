"""The device alone: wireguard-go here, and the kernel's in a guest."""

import os
from base64 import b64encode
from contextlib import closing

import pytest

from edgeproxy.site.wireguard import device, userspace
from edgeproxy.site.wireguard.identity import end_address
from edgeproxy.site.wireguard.paths.actions import Reading, Remove, Write
from tests.lab.wireguard.sites import wireguard_go_of
from tests.lab.wireguard.world import PORT


def test_entries_are_read_back_as_written_and_the_next_agent_finds_them(lab):
    node, private_key = lab.site("shop").node("a"), os.urandom(32)
    keys = [b64encode(os.urandom(32)).decode() for _ in range(400)]  # More than one netlink message holds.
    places = [("192.0.2.1", 1), ("2001:db8::1", 65535), None]
    wanted = {key: Reading(places[n % 3]) for n, key in enumerate(keys)}
    with node.entered():
        with closing(device.open_device(lab.folder, private_key, PORT)) as first:
            first.write([Write(key, places[n % 3], (f"{end_address(n)}/32",)) for n, key in enumerate(keys)])
            first.write([Remove(keys[0]), Write(keys[1], afresh=True), Write(keys[3], keepalive=0)])
        del wanted[keys[0]]
        with closing(device.open_device(lab.folder, private_key, PORT)) as second:
            assert second.read() == wanted | {keys[1]: Reading()}
        assert device.remove(lab.folder) and not device.remove(lab.folder)


def test_a_wireguard_go_that_holds_too_much_is_ended(lab, monkeypatch):
    node = lab.site("shop").node("a")
    with node.entered(), closing(userspace.UserspaceDevice(lab.folder)) as wireguard:
        assert wireguard.read() == {} and wireguard_go_of(node)
        assert (lab.folder / userspace.SOCKET_NAME).stat().st_mode & 0o077 == 0
        monkeypatch.setattr(userspace, "MAX_RESIDENT_BYTES", 1 << 20)
        with pytest.raises(OSError, match="held over 1 MiB"):
            wireguard.read()
        assert not wireguard_go_of(node)
