"""iptables-save and iptables-restore."""

from pathlib import Path

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.runtime import programs

_TIMEOUT_SECONDS = 120
_LOCK_WAIT_SECONDS = 5


def legacy_tables(family: Family) -> list[str]:
    """Those that the kernel has loaded."""
    try:
        return Path("/proc/net", "ip6_tables_names" if family == 6 else "ip_tables_names").read_text().split()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise BackendError(f"cannot read {error.filename}: {error.strerror}") from error


class Tools:
    def __init__(self, family: Family, flavour: str) -> None:
        self.name = f"{'ip6' if family == 6 else 'ip'}tables-{flavour}"
        self.legacy = flavour == "legacy"
        self._family = family
        save, restore = (programs.find(f"{self.name}-{verb}") for verb in ("save", "restore"))
        if not (save and restore):
            raise BackendError(f"{self.name}-restore is missing: install the package iptables")
        self._save, self._restore = save, restore

    def has_loaded(self, table: str) -> bool:
        """Whether the kernel has this legacy table."""
        try:
            return table in legacy_tables(self._family)
        except BackendError:
            return False

    def save(self, table: str = "") -> str:
        """By default all tables. Naming a legacy table loads it."""
        command = [self._save, "--table", table] if table else [self._save]
        return "" if self.legacy and not legacy_tables(self._family) else run(command)

    def restore(self, script: str) -> None:
        run([self._restore, "--noflush", "--wait", str(_LOCK_WAIT_SECONDS)], script)


def run(command: list[str], stdin: str = "", seconds: float = _TIMEOUT_SECONDS) -> str:
    try:
        return programs.run(command, seconds, stdin)
    except OSError as error:
        raise BackendError(str(error)) from error
