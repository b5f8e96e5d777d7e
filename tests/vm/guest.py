"""A Debian kernel under QEMU, with no network card, that runs one shell command and powers off.

Its files are folders of this machine, shared read-only by 9p. What it writes goes to its own memory.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.vm import debian

ROOT = Path(__file__).parents[2]
MARKER = "EDGEPROXY_IN_GUEST"


class Machine(NamedTuple):
    kernel_package: str
    console: str
    qemu: str


MACHINES = {
    "amd64": Machine("linux-image-amd64", "ttyS0", "qemu-system-x86_64 -cpu Nehalem"),
    "arm64": Machine("linux-image-arm64", "ttyAMA0", "qemu-system-aarch64 -machine virt -cpu cortex-a72"),
    "armhf": Machine(
        "linux-image-armmp", "ttyAMA0", "qemu-system-arm -machine virt,highmem=off -cpu cortex-a15"
    ),
}

# The last two keep the kernel from taking its clocks for broken when the emulator is kept waiting.
_KERNEL_OPTIONS = "quiet panic=-1 mitigations=off init_on_alloc=0 no_timer_check tsc=reliable"
_BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")

_INIT = """#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
share() {{ mkdir -p $2; mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,$3 $1 $2; }}
overlay() {{
    share $1 /root/.shares/$1/lower ro,cache=loose
    cd /root/.shares/$1
    mkdir -p upper work "/root$2"
    mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay "/root$2"
}}
mkdir -p /root
mount -t tmpfs -o mode=755 root /root
{overlays}
share result /root/result rw
cd /root
mkdir -p dev proc sys run root opt var/lib var/log var/tmp tmp
chmod 1777 tmp
for name in bin sbin lib lib64; do ln -s usr/$name $name; done
ln -s /run var/run
mount -t devtmpfs dev dev
mount -t proc proc proc
mount -t sysfs sys sys
mount -t tmpfs run run
mount -t cgroup2 cgroup sys/fs/cgroup
mkdir dev/shm dev/pts
mount -t devpts pts dev/pts
ln -s /proc/self/fd dev/fd
ln -s /proc/self/fd/0 dev/stdin
cp /bin/busybox busybox
# An image lacks these. The kernel needs the first, and the demo the second.
for tool in usr/sbin/modprobe usr/bin/mount; do [ -L $tool -o -e $tool ] || ln -s /busybox $tool; done
exec switch_root /root /busybox sh -c \\
    'echo "Linux $(/busybox uname -rm)"; /bin/sh /result/job </dev/null; echo $? >/result/status; /busybox poweroff -f'
"""  # noqa: E501


def inside():
    return MARKER in os.environ


def own_folders():
    """Those that give a guest this machine's programs, and the project with its history."""
    history = subprocess.run(
        ["git", "rev-parse", "--git-common-dir"], cwd=ROOT, capture_output=True, text=True
    )
    wanted = ("/usr", "/etc", ".", ".tools", sys.base_prefix, sys.prefix, history.stdout.strip())
    needed = {(ROOT / each).resolve() for each in wanted}
    return {path: path for path in needed if not needed.intersection(path.parents)}


def run(release, architecture, folders, command, env, seconds):
    """The command's exit status. `folders` maps paths in the guest to this machine's, and has /usr."""
    with prepared(release, architecture, folders, command, env) as (qemu, status):
        subprocess.run(qemu, stdin=subprocess.DEVNULL, check=True, timeout=seconds)
        if not status.exists():
            raise RuntimeError("the guest stopped before its command ended")
        return int(status.read_text())


@contextmanager
def prepared(release, architecture, folders, command, env):
    """QEMU's command line, and the file that will hold the exit status."""
    machine = MACHINES[architecture]
    kernel = debian.unpacked(release, architecture, machine.kernel_package, "busybox-static")
    folders = dict(sorted({**folders, Path("/usr/lib/modules"): kernel / "lib/modules"}.items()))
    with tempfile.TemporaryDirectory() as temporary:
        result = Path(temporary, "result")
        result.mkdir()
        exports = (shlex.quote(f"{name}={value}") for name, value in {**env, MARKER: "1"}.items())
        (result / "job").write_text(f"export {' '.join(exports)}\n{command}\n")
        qemu = [*machine.qemu.split(), "-accel", _accelerator(architecture), "-smp", "1", "-m", "3000"]
        qemu += ["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
        qemu += ["-kernel", next(kernel.glob("boot/vmlinuz-*"))]
        qemu += ["-initrd", _initramfs(kernel, folders, Path(temporary))]
        qemu += ["-append", f"console={machine.console} {_KERNEL_OPTIONS}"]
        shares = {f"share{index}": f"{path},readonly=on" for index, path in enumerate(folders.values())}
        for tag, path in (shares | {"result": result}).items():
            qemu += ["-virtfs", f"local,mount_tag={tag},security_model=none,multidevs=remap,path={path}"]
        yield qemu, result / "status"


def _accelerator(architecture):
    """Emulation works everywhere. KVM, in a machine that is itself virtual, may open and then hang."""
    return os.environ.get("VM_ACCEL", "tcg") if architecture == "amd64" else "tcg"


def _initramfs(kernel, folders, scratch):
    tree, version = scratch / "initramfs", next(kernel.glob("lib/modules/*")).name
    (tree / "bin").mkdir(parents=True)
    (tree / "modules").mkdir()
    shutil.copy(kernel / "bin/busybox", tree / "bin")
    modprobe = ["/sbin/modprobe", "--dirname", kernel, "--set-version", version, "--show-depends", "--all"]
    steps = subprocess.check_output([*modprobe, *_BOOT_MODULES], text=True).splitlines()
    modules = dict.fromkeys(step.split()[1] for step in steps if step.startswith("insmod"))
    for index, module in enumerate(modules):
        shutil.copy(module, tree / f"modules/{index:02}.ko")
    overlays = (f"overlay share{index} {shlex.quote(str(path))}" for index, path in enumerate(folders))
    (tree / "init").write_text(_INIT.format(overlays="\n".join(overlays)))
    (tree / "init").chmod(0o755)
    archive = scratch / "initramfs.cpio"
    subprocess.run(f"find . | cpio --quiet -o -H newc >{archive}", shell=True, cwd=tree, check=True)
    return archive
