"""A guest is killed while it writes the cache and the keys to an ext4 disk.

What its kernel had not sent to the disk is lost, as in a power cut. A boot is slow, so between the kills
the guest is also frozen many times, and a copy of its disk is opened here.
"""

import compileall
import itertools
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from edgeproxy.lab.waiting import wait_for
from tests.vm import guest, writer

COPIES_A_BOOT = 10
_ENVIRONMENT = {"PATH": "/usr/bin:/usr/sbin"}
_JOB = "modprobe --all virtio_blk crc32c_generic ext4 && mkdir /disk && mount -t ext4 /dev/vda /disk && "
_JOB += f"cd {shlex.quote(str(guest.ROOT))} && {shlex.quote(sys.executable)} -m tests.vm.writer /disk"


class Boot:
    def __init__(self, qemu, console):
        self.qemu, self._console = qemu, console

    def said(self):
        """The latest of each thing that the writer has printed."""
        text = self._console.read_text(errors="replace")
        assert self.qemu.poll() is None, text[-3000:]
        lines = (
            line for line in text.splitlines() if line.startswith("{") and line.count("{") == line.count("}")
        )
        return {key: value for line in lines for key, value in json.loads(line).items()}

    def promised(self):
        said = self.said()
        return {name: said[name] for name in writer.WRITERS}

    def freeze(self):
        self.qemu.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.qemu.pid, os.WSTOPPED)


@contextmanager
def booted(disk):
    # As slow as an SD card, so that most of the guest's time is spent in the middle of a write.
    drive = ("-drive", f"file={disk},format=raw,if=virtio,throttling.iops-write=100")
    console = disk.with_name("console")
    with (
        guest.prepared(12, "amd64", guest.own_folders(), _JOB, _ENVIRONMENT) as (command, _),
        console.open("wb") as output,
        subprocess.Popen([*command, *drive], stdin=subprocess.DEVNULL, stdout=output) as qemu,
    ):
        try:
            yield Boot(qemu, console)
        finally:
            qemu.kill()


def files_of(disk, folder):
    """As the next boot would find them, once the file system's journal is replayed."""
    assert subprocess.run(["e2fsck", "-p", "-E", "journal_only", disk], capture_output=True).returncode in (
        0,
        1,
    )
    subprocess.run(["debugfs", "-R", f"rdump / {folder}", disk], check=True, capture_output=True)
    return folder


def lost(found, promised):
    return {name: (found[name], promised[name]) for name in found if found[name] < promised[name]}


def cut_short(boot, disk):
    """Checks a copy of the frozen guest's disk, and returns the kinds of file that were being written."""
    promised, copy = boot.promised(), disk.with_name("copy")
    subprocess.run(["cp", "--sparse=always", disk, copy], check=True)
    with tempfile.TemporaryDirectory() as folder:
        files = files_of(copy, Path(folder))
        drafts = {"cache": "*-journal", "peers": "*.new", "key": f"{promised['key'] + 1}.key.*"}
        kinds = [name for name, draft in drafts.items() if any(p.stat().st_size for p in files.glob(draft))]
        assert not lost(writer.opened(files), promised)
    return kinds


def test_the_cache_and_the_keys_open_whole_after_each_power_cut(tmp_path):
    compileall.compile_dir(guest.ROOT / "edgeproxy", quiet=1)  # Or each boot would.
    disk, pauses = tmp_path / "disk", random.Random(1)
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", disk, "32M"], check=True)
    promised, seen = dict.fromkeys(writer.WRITERS, 0), Counter()
    for victim in writer.WRITERS:  # Each kind of file is the one in mid-write at one of the kills.
        with booted(disk) as boot:
            found = wait_for(lambda: boot.said().get("found"), "the guest to open its files", 120, 0.2)
            assert not lost(found, promised)
            wait_for(lambda: boot.said().keys() > writer.WRITERS.keys(), "a write of each kind", 60, 0.2)
            for copies in itertools.count(1):
                boot.freeze()
                seen.update(["copies", *(kinds := cut_short(boot, disk))])
                if copies >= COPIES_A_BOOT and victim in kinds:
                    break
                boot.qemu.send_signal(signal.SIGCONT)
                time.sleep(pauses.uniform(0, 0.2))
            promised = boot.promised()
    (tmp_path / "last").mkdir()
    assert not lost(writer.opened(files_of(disk, tmp_path / "last")), promised)
    print(f"After the writes {promised}, these were found in mid-write: {seen}")
