"""Looks at the host, and changes nothing."""

import errno
import json
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

from edgeproxy.admin.doctor.evidence import Firewall, HostEvidence, NftChain, ProcessEvidence
from edgeproxy.dataplane.dns.link import held_addresses
from edgeproxy.dns.resolv_conf import name_servers
from edgeproxy.host import capabilities, sysctls
from edgeproxy.host.links import read_facts
from edgeproxy.runtime import programs
from edgeproxy.runtime.config import Config
from edgeproxy.runtime.sockets import Sockets
from edgeproxy.scope.dns_addresses import DNS_PORT, SPARE_DNS_PORT

_SYSCTLS = (
    "net.ipv4.ip_forward",
    "net.ipv6.conf.all.forwarding",
    "net.bridge.bridge-nf-call-iptables",
    "net.bridge.bridge-nf-call-ip6tables",
    "net.netfilter.nf_conntrack_count",
    "net.netfilter.nf_conntrack_max",
)
_PROXIES = ("edgeproxy", "kube-proxy")  # How their tables' names begin.
_DNS_PORTS = (DNS_PORT, SPARE_DNS_PORT)
_COMMAND_SECONDS = 60  # A dump of kube-proxy's rules for a large cluster is slow.
_CONNECT_SECONDS = 4  # Time for three SYNs.
_TUN = "/dev/net/tun"


def look_at_process(config: Config) -> ProcessEvidence:
    nearest = next(filter(os.path.exists, (config.state_dir, *config.state_dir.parents)))
    return ProcessEvidence(
        missing_capabilities=tuple(capabilities.missing("NET_ADMIN", "NET_BIND_SERVICE", "NET_RAW")),
        state_dir_writable=os.access(nearest, os.W_OK),
        nameservers=tuple(address for address, _ in name_servers(_read(config.dns.resolv_conf).encode())),
    )


def look_at_host(config: Config, try_ports: bool) -> HostEvidence:
    """A running agent holds its ports, and says itself which it could not get."""
    values = {key: _read(Path("/proc/sys", key.replace(".", "/"))) for key in _SYSCTLS}
    links = json.loads(_output("ip", "-json", "-details", "link") or "[]")
    kinds = {link["ifname"]: link.get("linkinfo", {}).get("info_kind") for link in links}
    masters = {link.get("master") for link in links if kinds[link["ifname"]] == "veth"}
    return HostEvidence(
        sysctls={key: int(value) for key, value in values.items() if value},
        links=tuple(name for _, name in socket.if_nameindex()),
        pod_bridges=tuple(name for name, kind in kinds.items() if kind == "bridge" and name in masters),
        lan_bridges=tuple(name for name in _links_with_routers() if kinds.get(name) == "bridge"),
        filtered_bridges=tuple(
            (link["ifname"], program)
            for link in links
            for program in ("iptables", "ip6tables")
            if link.get("linkinfo", {}).get("info_data", {}).get(f"nf_call_{program}")
        ),
        routes=_routes(),
        firewall=_firewall(),
        taken_ports=_taken_ports(config) if try_ports else (),
        unmet_sysctls=sysctls.unmet(),
        unserved_dns=_unserved_dns() if try_ports else (),
        wireguard_lacks=_wireguard_lacks() if config.wireguard.enabled else (),
        closed_rendezvous={
            each.node: fault
            for each in config.wireguard.rendezvous
            if each.node != config.node_name and (fault := _tcp_fault(each.host, each.port))
        },
    )


def _wireguard_lacks() -> tuple[str, ...]:
    needs = {_TUN: Path(_TUN).exists(), "wireguard-go": programs.find("wireguard-go")}
    lacking = tuple(name for name, found in needs.items() if not found)
    return () if Path("/sys/module/wireguard").exists() else lacking


def _tcp_fault(host: str, port: int) -> str:
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except TimeoutError:
        return "does not answer"
    except ConnectionRefusedError:
        return "refuses connections"
    except OSError as error:
        return f"is out of reach ({error.strerror})"
    return ""


def _links_with_routers() -> list[str]:
    routes = json.loads(_output("ip", "-4", "-json", "route") or "[]")
    return sorted({route["dev"] for route in routes if "gateway" in route and route["dst"] != "default"})


def _routes() -> tuple[str, ...] | None:
    if (listing := _output("ip", "-4", "-json", "route", "show", "table", "all")) is None:
        return None
    unicast = (route["dst"] for route in json.loads(listing) if route.get("type", "unicast") == "unicast")
    return tuple("0.0.0.0/0" if each == "default" else each for each in unicast)


def _firewall() -> Firewall | None:
    names = ["iptables-nft", "ip6tables-nft"]
    # Asking for a legacy table would load its modules, which other programs take as a sign to use it.
    names += [f"{ip}tables-legacy" for ip in ("ip", "ip6") if _read(Path(f"/proc/net/{ip}_tables_names"))]
    dumps = {name: dump for name in names if (dump := _output(f"{name}-save")) is not None}
    listing = _output("nft", "--json", "list", "chains")
    if listing is None and not dumps:
        return None
    chains = []
    for item in json.loads(listing)["nftables"] if listing else ():
        if chain := item.get("chain"):
            name = chain["family"], chain["table"], chain["name"]
            drops = chain.get("hook") == "forward" and chain.get("policy") == "drop"
            chains.append(NftChain(*name, drops, _rules_of(*name) if drops else "", _shut_hook(chain)))
    return Firewall(tuple(chains), listing is None and "iptables-nft" in dumps, dumps)


def _shut_hook(chain: dict[str, str]) -> str:
    """The hook, if the chain is a firewall's at input or output, and drops or rejects. Otherwise ""."""
    hook, table = chain.get("hook", ""), chain["table"]
    if hook not in ("input", "output") or chain.get("type") != "filter" or table.startswith(_PROXIES):
        return ""
    if chain.get("policy") == "drop":
        return hook
    return hook if re.search('{"(drop|reject)":', _rules_of(chain["family"], table, chain["name"])) else ""


def _unserved_dns() -> tuple[str, ...]:
    listing = _output("ss", "--listening", "--udp", "--numeric", "--no-header")
    bound = set((listing or "").replace("[", "").replace("]", "").split())
    held = sorted(held_addresses(read_facts())) if listing is not None else ()
    return tuple(each for each in held if bound.isdisjoint(f"{each}:{port}" for port in _DNS_PORTS))


def _rules_of(family: str, table: str, name: str) -> str:
    command = {"nftables": [{"list": {"chain": {"family": family, "table": table, "name": name}}}]}
    return _output("nft", "--json", "--file", "-", stdin=json.dumps(command)) or ""


def _taken_ports(config: Config) -> tuple[tuple[str, str], ...]:
    wanted = [
        ("--health-address", socket.SOCK_STREAM, *config.health_address),
        ("--metrics-address", socket.SOCK_STREAM, *config.metrics_address),
    ]
    for address in config.dns.addresses if config.dns.enabled else ():
        wanted += [
            ("--dns-address", kind, address, SPARE_DNS_PORT)
            for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM)
        ]
    taken, sockets = [], Sockets()
    for flag, kind, address, port in wanted:
        try:
            sockets.listen(kind, address, port).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                taken.append(
                    (flag, f"{'UDP' if kind == socket.SOCK_DGRAM else 'TCP'} port {port} of {address}")
                )
        sockets.close()
    return tuple(taken)


def _output(program: str, *arguments: str, stdin: str = "") -> str | None:
    """None if the program is missing or fails."""
    if path := programs.find(program):
        with suppress(OSError):
            return programs.run([path, *arguments], _COMMAND_SECONDS, stdin)
    return None


def _read(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(1 << 16).strip()
    except OSError:
        return ""
