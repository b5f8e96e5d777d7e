"""The shipped unit, under a real systemd that is process 1 of a lab's node."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.network import CLOUD_ADDRESS
from edgeproxy.lab.waiting import wait_equal, wait_for

ROOT = Path(__file__).parents[2]
UNIT = ROOT / "daemonset/edgeproxy.service"
SETTINGS = Path("/etc/default/edgeproxy")

# systemd sees only the units in the folder $0, and none of the machine's.
_BOOT = """
    mount -t tmpfs run /run; umount /sys/fs/cgroup; mount -t cgroup2 cgroup /sys/fs/cgroup
    exec env -i container=lab SYSTEMD_UNIT_PATH=$0 /lib/systemd/systemd --unit=multi-user.target \\
        --log-target=null --show-status=no
"""

_PROGRAM = f"""#!{Path(sys.executable).resolve()}
import sys
sys.path[:0] = ["/opt/edgeproxy/source", "/opt/edgeproxy/libraries"]
from edgeproxy.cli.main import main
main()
"""


class Systemd:
    def __init__(self, node, units):
        private = ("unshare", "--mount", "--pid", "--cgroup", "--fork", "--kill-child", "--mount-proc")
        self.node, self.process = node, node.start("systemd", *private, "sh", "-ec", _BOOT, units)
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        self.enter = (
            "nsenter",
            "--mount",
            "--pid",
            "--target",
            wait_for(children.read_text, "systemd").strip(),
        )
        wait_equal(lambda: self.show("ActiveState"), "active")

    def run(self, *command):
        return self.node.run(*self.enter, *command)

    def show(self, name):
        return self.node.attempt(*self.enter, "systemctl", "show", "-P", name, "edgeproxy").stdout.strip()


@pytest.fixture
def units():
    """The manual's steps. In place of a second installation, /opt/edgeproxy is this one."""
    folder = Path("/opt/units")
    (folder / "multi-user.target.wants").mkdir(parents=True)
    for name in ("multi-user", "basic", "sysinit"):
        (folder / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    shutil.copy(UNIT, folder)
    (folder / "multi-user.target.wants" / UNIT.name).symlink_to(folder / UNIT.name)
    (folder / "edgeproxy.service.d").mkdir()  # There is no journal.
    (folder / "edgeproxy.service.d/log.conf").write_text(f"[Service]\nStandardOutput=append:{folder}/log\n")
    # Mounts and not links, since the unit hides /tmp, where a clone may be.
    program = Path("/opt/edgeproxy/bin/edgeproxy")
    mounts = {"source/edgeproxy": ROOT / "edgeproxy", "libraries": sysconfig.get_path("purelib")}
    for target, source in mounts.items():
        subprocess.run(["mount", "--bind", "--mkdir", source, f"/opt/edgeproxy/{target}"], check=True)
    program.parent.mkdir(exist_ok=True)
    program.write_text(_PROGRAM)
    program.chmod(0o755)
    yield folder
    print((folder / "log").read_text())
    subprocess.run(["umount", *(f"/opt/edgeproxy/{target}" for target in mounts)], check=True)
    shutil.rmtree(folder)
    shutil.rmtree("/var/lib/edgeproxy", ignore_errors=True)


def configure(node, **flags):
    flags |= {"node_name": node.name, "upstream": CLOUD_ADDRESS}
    SETTINGS.write_text("".join(f"EDGEPROXY_{name.upper()}={value}\n" for name, value in flags.items()))


@pytest.mark.parametrize("backend", ["nftables", "iptables-legacy"])
def test_the_unit_serves_restarts_and_boots_from_its_cache(world, units, backend):
    def wait_served(starts):
        # An answer alone says nothing of a new agent, since the kernel goes on with the last one's.
        wait_equal(lambda: (units / "log").read_text().count(" ready: "), starts)
        wait_equal(lambda: lookup(client, service.name, timeout=1), service.ip)
        service.reaches(client, "remote1")

    node, client, service = world.node, world.pod, world.service("remote1")
    manifests = shutil.copytree(world.source.folder, units / "manifests")
    configure(node, backend=backend, manifests=manifests)
    systemd = Systemd(node, units)
    wait_served(starts=1)
    assert "CapEff:\t0000008000003400" in systemd.run("cat", f"/proc/{systemd.show('MainPID')}/status")
    assert backend in systemd.run("/opt/edgeproxy/bin/edgeproxy", "status")

    systemd.run("systemctl", "kill", "--signal=KILL", "edgeproxy")
    service.reaches(client, "remote1")
    wait_equal(lambda: systemd.show("NRestarts"), "1")
    wait_served(starts=2)
    systemd.run("systemctl", "stop", "edgeproxy")
    assert (systemd.show("Result"), systemd.show("ExecMainStatus")) == ("success", "0")

    node.site.cut_uplink()
    node.reboot()
    client = node.pod("client")
    configure(node, backend=backend, api_server=f"http://{CLOUD_ADDRESS}")
    systemd = Systemd(node, units)
    wait_served(starts=3)

    systemd.run("systemctl", "stop", "edgeproxy")
    systemd.run("/opt/edgeproxy/bin/edgeproxy", "cleanup")
    assert "edgeproxy" not in (node.run("nft", "list", "tables") + node.run("iptables-legacy-save")).lower()
