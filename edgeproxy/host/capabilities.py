"""What this process is allowed to do."""

from pathlib import Path

from edgeproxy.runtime.errors import FatalError

_BITS = {"NET_BIND_SERVICE": 10, "NET_ADMIN": 12, "NET_RAW": 13, "BPF": 39}  # linux/capability.h


def missing(*names: str) -> list[str]:
    status = Path("/proc/self/status").read_text()
    effective = int(status.partition("CapEff:")[2].split()[0], 16)
    return [name for name in names if not effective >> _BITS[name] & 1]


def require(*names: str) -> None:
    if lacking := missing(*names):
        raise FatalError(
            f"missing the capability {' and '.join(lacking)}: run as root,"
            " or add it to the container's securityContext.capabilities"
        )
