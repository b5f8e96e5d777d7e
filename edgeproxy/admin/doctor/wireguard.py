"""The doctor's checks of WireGuard: its device, its keys, the rendezvous's ports, its paths and their MTU."""

from collections.abc import Callable, Sequence

from edgeproxy.admin.doctor.evidence import AgentEvidence, HostEvidence
from edgeproxy.admin.doctor.findings import Result, Results
from edgeproxy.runtime.config import Rendezvous
from edgeproxy.runtime.problems import Problem
from edgeproxy.site.status import RendezvousStatus

_KEY_REASONS = "WireGuardKey"  # How they begin.
_DEVICE_FAILING = "WireGuardDeviceFailing"
_TLS_UNAVAILABLE = "WireGuardTlsUnavailable"
_MAX_NAMED = 5  # Peers with one fault. A rendezvous has every node as a peer.
_NO_AGENT: tuple[Result, str, str] = ("skipped", "Only a running agent can tell.", "Run this beside one.")


def covers(problem: Problem, agent: AgentEvidence) -> bool:
    """Whether a check here says more of it."""
    device_reason = agent.wireguard.device_reason if agent.wireguard else ""
    return problem.reason.startswith(_KEY_REASONS) or problem.reason in (device_reason, _TLS_UNAVAILABLE)


def _device(host: HostEvidence, agent: AgentEvidence) -> Results:
    if status := agent.wireguard:
        if status.device_reason == _DEVICE_FAILING:
            remedy = f"See {_DEVICE_FAILING} in docs/troubleshooting.md."
            yield "error", f"There is no WireGuard device, as {status.device_fault}.", remedy
        elif status.device_fault:
            cause, _, remedy = status.device_fault.rpartition(": ")
            yield "error", _sentence(cause), _sentence(remedy)
    elif host.wireguard_lacks:
        yield (
            "warning",
            f"The module wireguard is not loaded, and this node lacks {' and '.join(host.wireguard_lacks)}.",
            "Run `modprobe wireguard`. If the kernel has none, run `modprobe tun` and install wireguard-go.",
        )


def _keys(host: HostEvidence, agent: AgentEvidence) -> Results:
    if not agent.wireguard:
        yield _NO_AGENT
        return
    keyless = all(each.fault == "no-key" for each in agent.wireguard.rendezvous)
    for problem in agent.problems:
        if problem.reason.startswith(_KEY_REASONS):
            is_own = problem.subject == f"Node {agent.config.node_name}"
            result: Result = "error" if keyless or is_own else "warning"
            cause, _, remedy = problem.message.rpartition("; ")
            yield result, _sentence(cause), _sentence(remedy)


def _ports(host: HostEvidence, agent: AgentEvidence) -> Results:
    paths = {each.name: each for each in agent.wireguard.rendezvous} if agent.wireguard else {}
    result: Result = "error" if all(each.path == "none" for each in paths.values()) else "warning"
    for each in agent.config.wireguard.rendezvous:
        path = paths.get(each.node)
        if path and path.fault == "unresolved":
            remedy = "Mend that name or this node's resolver, or give --rendezvous an IP address."
            yield result, f"{each.host}, the rendezvous {each.node}, has no address.", remedy
        elif path and path.fault == "silent":
            yield result, *_silent(each, host.closed_rendezvous.get(each.node))
        else:
            yield from _half_open(each, path, host.closed_rendezvous.get(each.node))
    for problem in agent.problems:
        if problem.reason == _TLS_UNAVAILABLE:
            remedy = "Free the port, which `ss -lntp` shows, or give every node another in --rendezvous."
            yield "warning", f"{problem.subject}: {problem.message}.", remedy


def _silent(rendezvous: Rendezvous, tcp_fault: str | None) -> tuple[str, str]:
    where = f"The rendezvous {rendezvous.node} at {rendezvous.host}"
    if tcp_fault:
        return (
            f"{where} does not answer on UDP port {rendezvous.port}, and its TCP port {tcp_fault}.",
            f"If the uplink works and that node's agent runs: {_open('UDP and TCP', rendezvous)}",
        )
    return (
        f"{where} takes connections on TCP port {rendezvous.port}, but its WireGuard does not answer.",
        f"Run `edgeproxy doctor` on {rendezvous.node}: it may not believe this node's key. If it does,"
        f" a proxy is in the way: {_open('UDP', rendezvous)}",
    )


def _half_open(rendezvous: Rendezvous, path: RendezvousStatus | None, tcp_fault: str | None) -> Results:
    port = f"port {rendezvous.port} of the rendezvous {rendezvous.node}"
    if path and path.udp_blocked:
        message = f"UDP {port} is blocked, so traffic goes over TLS, which is slower and never punched."
        yield "warning", message, _sentence(_open("UDP", rendezvous))
    elif tcp_fault:
        message = f"TCP {port} {tcp_fault}, so there is no path whenever UDP is blocked."
        yield "warning", message, _sentence(_open("TCP", rendezvous))


def _open(protocols: str, rendezvous: Rendezvous) -> str:
    return (
        f"allow {protocols} to port {rendezvous.port} of {rendezvous.host}, out of this site and into the"
        f" network and the firewall of {rendezvous.node}."
    )


def _paths(host: HostEvidence, agent: AgentEvidence) -> Results:
    if not (status := agent.wireguard):
        yield _NO_AGENT
        return
    if all(each.path == "none" for each in status.rendezvous):
        return  # Another check has the cause.
    rendezvous = {each.name for each in status.rendezvous}
    lost = [p for p in status.peers if p.path == "none" and not p.key_fault and p.name not in rendezvous]
    if lost:
        yield (
            "warning",
            f"There is no path to {_some([f'{each.name} ({each.why})' for each in lost])}.",
            "See that the node is online, and run `edgeproxy doctor` there.",
        )


def _mtu(host: HostEvidence, agent: AgentEvidence) -> Results:
    if not (status := agent.wireguard):
        yield _NO_AGENT
        return
    narrow = {each.name: each.mtu for each in status.peers if each.mtu}
    narrow |= {each.name: each.mtu for each in status.rendezvous if each.mtu}
    if narrow:
        sizes = _some([f"{name} ({mtu} bytes)" for name, mtu in sorted(narrow.items())])
        yield (
            "warning",
            f"Full-size packets are lost on the way, so the tunnel's MTU is lowered for {sizes}.",
            "Traffic still flows, in smaller packets. Find the narrow link with `tracepath`, and give it an"
            " MTU of 1,500, or let it pass fragments and ICMP.",
        )


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MAX_NAMED} more" if len(items) > _MAX_NAMED else ""
    return ", ".join(items[:_MAX_NAMED]) + more


def _sentence(text: str) -> str:
    first, space, rest = text.partition(" ")  # A name such as wireguard-go keeps its spelling.
    return f"{first.capitalize() if first.isalpha() and first.islower() else first}{space}{rest.rstrip('.')}."


CHECKS: dict[str, Callable[[HostEvidence, AgentEvidence], Results]] = {
    "wireguard-device": _device,
    "wireguard-keys": _keys,
    "wireguard-ports": _ports,
    "wireguard-paths": _paths,
    "wireguard-mtu": _mtu,
}
