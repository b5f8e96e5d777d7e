"""The private key and the pins, on disks as sites really have them."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgeproxy.site.wireguard import key_files
from edgeproxy.site.wireguard.identity import numbers_for
from edgeproxy.site.wireguard.key_files import PEERS_FILE, Saved, ensure_key, private_key_path
from edgeproxy.site.wireguard.keyring import Pin
from tests.lab.wireguard.keys import made_up_key

SAVED = Saved("here", numbers_for("here")[1], {"far": Pin("1", numbers_for("far")[0], made_up_key("far"))})


def test_agents_that_race_get_one_key_and_clones_get_their_own(tmp_path):
    path = private_key_path(tmp_path / "new", "here")
    with ThreadPoolExecutor(4) as pool:
        (public,) = set(pool.map(ensure_key, [path] * 4))
    assert list(path.parent.iterdir()) == [path] and path.stat().st_mode & 0o777 == 0o600
    assert ensure_key(private_key_path(path.parent, "clone")) != public


@pytest.mark.parametrize("shape", ["{}", "{}\r\n", "\ufeff{}\n", " {} \n\n"])
def test_a_restored_key_is_read_however_it_was_saved(tmp_path, shape):
    path = tmp_path / "key"
    public = ensure_key(path)
    path.write_text(shape.format(path.read_text().strip()))
    path.chmod(0o644)
    assert ensure_key(path) == public and path.stat().st_mode & 0o777 == 0o600
    assert subprocess.check_output(["wg", "pubkey"], input=path.read_bytes()).decode().strip() == public


def test_a_damaged_key_is_neither_replaced_nor_shown(tmp_path):
    path = private_key_path(tmp_path, "here")
    ensure_key(path)
    path.write_text(part := path.read_text()[:40])
    command = [
        sys.executable,
        "-m",
        "edgeproxy",
        "wireguard",
        "key",
        "--node-name=here",
        "--state-dir",
        tmp_path,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and f"{path} is not a WireGuard key" in done.stderr
    assert part[:10] not in done.stdout + done.stderr and path.read_text() == part


def test_a_write_that_fails_leaves_what_was_there(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    key_files.save(tmp_path, SAVED)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        key_files.save(tmp_path, Saved("here", SAVED.number))
    with pytest.raises(OSError, match="No space"):
        ensure_key(tmp_path / "key")
    assert key_files.load(tmp_path, "here") == SAVED and len(list(tmp_path.iterdir())) == 1


def test_pins_that_are_damaged_or_another_nodes_are_not_used(tmp_path):
    key_files.save(tmp_path, SAVED)
    assert key_files.load(tmp_path, "clone").pins == {}
    sound = (tmp_path / PEERS_FILE).read_bytes()
    for damaged in (
        b"",
        sound[:-5],
        b"[" * 100_000,
        sound.replace(b"=", b"\\n"),
        sound.replace(b"far", b"fax"),
    ):
        (tmp_path / PEERS_FILE).write_bytes(damaged)
        with pytest.raises(OSError, match="damaged"):
            key_files.load(tmp_path, "here")
