"""Which of iptables' two flavours the host uses.

The kernel runs both, and a drop in either is final. So an ACCEPT of ours opens the host's firewall only if it
is written in the same flavour.
"""

from collections.abc import Mapping
from contextlib import suppress

from edgeproxy.cluster.records import FAMILIES
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.iptables.chains import PREFIX
from edgeproxy.dataplane.iptables.tools import Tools
from edgeproxy.runtime import programs

FLAVOURS = ("nft", "legacy")

# The kubelet makes these to tell others its flavour (KEP-3178). kube-proxy's image goes by them too.
_HINTS = (":KUBE-IPTABLES-HINT ", ":KUBE-KUBELET-CANARY ")
_OURS = PREFIX[:-1]


def of_host() -> tuple[str, str]:
    """The flavour, and the evidence for it."""
    return judge({flavour: _saved(flavour) for flavour in FLAVOURS}) or _of_default_program()


def judge(saved: Mapping[str, str]) -> tuple[str, str] | None:
    """From each flavour's `iptables-save`. KubeEdge leaves no hint, nor does a kubelet yet to start."""
    lines = {flavour: saved[flavour].splitlines() for flavour in FLAVOURS}
    for flavour in FLAVOURS:
        if any(line.startswith(_HINTS) for line in lines[flavour]):
            return flavour, "the kubelet's chains are there"
    nft, legacy = (sum(map(_is_foreign_rule, lines[flavour])) for flavour in FLAVOURS)
    if nft == legacy:
        return None
    return "nft" if nft > legacy else "legacy", "most of the host's rules are there"


def _is_foreign_rule(line: str) -> bool:
    """A policy of DROP counts as one."""
    return _OURS not in line and (line.startswith("-A ") or (line.startswith(":") and " DROP " in line))


def _saved(flavour: str) -> str:
    text = ""
    for family in FAMILIES:
        with suppress(BackendError):  # The kernel or the tools lack it, so it has no rules.
            text += Tools(family, flavour).save()
    return text


def _of_default_program() -> tuple[str, str]:
    """Outside a container, this is the host's own."""
    version = ""
    with suppress(OSError):
        version = programs.run(["iptables", "--version"], seconds=30)
    return "legacy" if "(legacy)" in version else "nft", "the host's rules show no preference"
