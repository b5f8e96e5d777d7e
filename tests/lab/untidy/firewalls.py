"""Real ufw and firewalld on a node of the lab, with their stock settings.

`make test-setup` unpacks them and does not install them. Each runs in a mount namespace where its files are
in place, with an /etc, a /run and a D-Bus of the node's own.
"""

import shutil
from pathlib import Path

from edgeproxy.lab.network import CLUSTER_CIDRS
from edgeproxy.lab.waiting import wait_for

_UNPACKED = Path(__file__).parents[3] / ".tools/firewalls"
_MOUNT = """
    mount -t overlay lab -o "ro,lowerdir=$1/usr:/usr" /usr
    mount -t overlay lab -o "ro,lowerdir=$1/etc:/etc" /etc
    mount --bind "$2/settings" "/etc/$3"
    mount --bind "$2/defaults" /etc/default
    mount --bind "$2/run" /run
    shift 3
    exec "$@"
"""
_BUS = """<busconfig>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>"""


class _Firewall:
    name = ""

    def __init__(self, node):
        assert _UNPACKED.is_dir(), "run `make test-setup`"
        self.node, self.folder = node, node.folder / f"{node.name}-{self.name}"
        shutil.copytree(_UNPACKED / "etc/default", self.folder / "defaults")
        shutil.copytree(_UNPACKED / "etc" / self.name, self.folder / "settings", symlinks=True)
        (self.folder / "run/dbus").mkdir(parents=True)
        self._inside = ("unshare", "--mount", "sh", "-ec", _MOUNT, "sh", _UNPACKED, self.folder, self.name)

    def run(self, script):
        """As root would on the node, in a shell that has this firewall's commands."""
        return self.node.run(*self._inside, "sh", "-ec", script)


class Ufw(_Firewall):
    """It drops what comes in and what is forwarded. It writes iptables rules, of the machine's flavour."""

    name = "ufw"

    def __init__(self, node, enabled=True):
        super().__init__(node)
        shared = _UNPACKED / "usr/share/ufw"
        for stock in (shared / "ufw.conf", *shared.glob("iptables/*.rules")):
            shutil.copy(stock, self.folder / "settings")
        if enabled:
            self.enable()

    def enable(self):
        self.run("ufw --force enable")

    def disable(self):
        self.run("ufw disable")

    def reload(self):
        self.run("ufw reload")

    def allow(self, *ports):
        """Each as "4793/udp"."""
        self.run("; ".join(f"ufw allow {port}" for port in ports))

    def let_pods_be_routed(self):
        """What any network plugin needs. Pods still cannot reach the node itself."""
        self.run("ufw default allow routed")


class Firewalld(_Firewall):
    """Every link is in the zone `public`, which rejects what comes in. It writes an nftables table."""

    name = "firewalld"

    def __init__(self, node, enabled=True):
        super().__init__(node)
        (self.folder / "run/bus.conf").write_text(_BUS)
        node.start("dbus", *self._inside, "dbus-daemon", "--nofork", "--config-file=/run/bus.conf")
        wait_for((self.folder / "run/dbus/system_bus_socket").exists, "D-Bus")
        if enabled:
            self.enable()

    def enable(self):
        flags = ("--nofork", "--nopid", "--log-target=console")
        self._daemon = self.node.start("firewalld", *self._inside, "firewalld", *flags)

        def running():
            assert self._daemon.running, self._daemon.output()
            return not self.node.attempt(*self._inside, "firewall-cmd", "--state").returncode

        wait_for(running, "firewalld", 60)

    def disable(self):
        self._daemon.stop()

    def reload(self):
        self.run("firewall-cmd --reload")

    def allow(self, *ports):
        """Each as "4793/udp"."""
        self.run(f"firewall-cmd --permanent {' '.join(f'--add-port={port}' for port in ports)}")
        self.reload()

    def let_pods_be_routed(self):
        """What any network plugin needs. Pods still cannot reach the node itself."""
        rules = "".join(
            f'<rule family="ipv{6 if ":" in cidr else 4}"><{end} address="{cidr}"/><accept/></rule>'
            for cidr in CLUSTER_CIDRS
            for end in ("source", "destination")
        )
        policy = (
            f'<policy target="CONTINUE"><ingress-zone name="ANY"/><egress-zone name="ANY"/>{rules}</policy>'
        )
        (self.folder / "settings/policies/pods.xml").write_text(policy)
        self.reload()


FIREWALLS = {"ufw": Ufw, "firewalld": Firewalld}
