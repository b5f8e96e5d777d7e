"""The chains, sets and maps of the Services table, as nft text. No I/O.

Everything but the hooks and the affinity set belongs to a *generation*, named by a prefix such as `g7/`.
A rewrite fills a new generation beside the live one, and then points the hooks at it. docs/architecture.md
draws the packet path.
"""

from collections.abc import Iterable, Sequence
from ipaddress import collapse_addresses, ip_network
from typing import NamedTuple

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.model import MASQUERADE_MARK, Masquerade

TABLE = "edgeproxy"
AFFINITY_SET = "affinity"
MAX_AFFINITIES = 262144  # Pairs of client and endpoint. Past it, further clients are served without affinity.

# Ahead of kube-proxy's chains, at -100 and 100: the first translation of a flow is the one that counts.
HOOKS = {"prerouting": -110, "output": -110, "postrouting": 90}

_MARK = f"meta mark set meta mark | {MASQUERADE_MARK:#x}"


def nft_family(family: Family) -> str:
    return "ip6" if family == 6 else "ip"


class Picker(NamedTuple):
    """A chain and its maps, shared by all frontends of one shape. Their number is not the Services'."""

    node_port: bool
    outside: bool
    masquerade: Masquerade
    size: int
    affinity_seconds: int
    hops: bool

    @property
    def ticketed(self) -> bool:
        return bool(self.affinity_seconds or self.hops)


class Layout:
    def __init__(self, family: Family, generation: int, table: str = TABLE) -> None:
        self.ip = nft_family(family)
        self.table = f"{self.ip} {table}"
        self.prefix = f"g{generation}/"
        self._loopback = "::1" if family == 6 else "127.0.0.0/8"
        self._port_key = port = "meta l4proto . th dport"
        self._address_key = door = f"{self.ip} daddr . {port}"
        source, g = f"{self.ip} saddr", self.prefix
        # nft 1.0.6 miscompiles `meta l4proto` in the key of a set of ranges.
        self._allowed_key = (
            f"{self.ip} daddr . {'ip6 nexthdr' if family == 6 else 'ip protocol'} . th dport . {source}"
        )
        # All by `typeof`: a set that a newer nft declares by `type` crashes the host's nft before 1.1.2.
        self._sets = {
            AFFINITY_SET: f"typeof {source} . meta priority; flags dynamic,timeout; size {MAX_AFFINITIES};",
            f"{g}pods": f"typeof {source}; flags interval;",
            f"{g}cluster-ips": f"typeof {source};",
            f"{g}hairpins": f"typeof {source} . {self.ip} daddr;",
            f"{g}not-for-node": f"typeof {door};",
            f"{g}guarded": f"typeof {door};",
            f"{g}allowed": f"typeof {self._allowed_key}; flags interval;",
            f"{g}addresses": f"typeof {door} : verdict;",
            f"{g}node-ports": f"typeof {port} : verdict;",
            f"{g}outside-addresses": f"typeof {door} : verdict;",
            f"{g}outside-node-ports": f"typeof {port} : verdict;",
        }

    def declare(self, names: Iterable[str]) -> str:
        """Makes these sets and maps if they are missing, and known to the rest of the script."""
        kinds = {name: "map" if " : " in self._sets[name] else "set" for name in names}
        return "".join(
            f"add {kind} {self.table} {name} {{ {self._sets[name]} }}\n" for name, kind in kinds.items()
        )

    def skeleton(self, pod_cidrs: Sequence[str]) -> str:
        g, ip, door, port = self.prefix, self.ip, self._address_key, self._port_key
        to_node = f"fib daddr type local {ip} daddr != {self._loopback}"
        pods = ", ".join(map(str, collapse_addresses(map(ip_network, pod_cidrs))))  # type: ignore[type-var]
        return f"""
            {self.declare(self._sets)}
            {f"add element {self.table} {g}pods {{ {pods} }}" if pods else ""}
            table {self.table} {{
                chain {g}refuse {{
                    meta l4proto tcp reject with tcp reset
                    reject
                }}
                chain {g}guard {{
                    {self._allowed_key} != @{g}allowed drop
                }}
                chain {g}services {{
                    {door} vmap @{g}addresses
                    {ip} daddr @{g}cluster-ips goto {g}refuse
                    {to_node} {port} vmap @{g}node-ports
                }}
                chain {g}outside {{
                    {door} vmap @{g}outside-addresses
                    {door} @{g}addresses goto {g}services
                    {to_node} {port} vmap @{g}outside-node-ports
                    goto {g}services
                }}
                chain {g}prerouting {{
                    {door} @{g}guarded jump {g}guard
                    {ip} saddr @{g}pods goto {g}services
                    goto {g}outside
                }}
                chain {g}output {{
                    {door} @{g}not-for-node accept
                    {door} @{g}guarded jump {g}guard
                    goto {g}services
                }}
                chain {g}postrouting {{
                    meta mark & {MASQUERADE_MARK:#x} != 0 meta mark set meta mark ^ {MASQUERADE_MARK:#x} masquerade fully-random
                    ct status dnat {ip} saddr . {ip} daddr @{g}hairpins masquerade fully-random
                }}
            }}
        """  # noqa: E501

    def hooks(self) -> str:
        """Makes this generation the live one."""
        return "".join(
            f"add chain {self.table} {hook} {{ type nat hook {hook} priority {priority}; policy accept; }}\n"
            f"flush chain {self.table} {hook}\n"
            f"add rule {self.table} {hook} goto {self.prefix}{hook}\n"
            for hook, priority in HOOKS.items()
        )

    def name(self, picker: Picker) -> str:
        return "".join(
            (
                f"{self.prefix}pick-{picker.size}",
                "-node-port" if picker.node_port else "",
                "-outside" if picker.outside else "",
                f"-masquerade-{picker.masquerade.value}",
                f"-sticky-{picker.affinity_seconds}" if picker.affinity_seconds else "",
                "-hops" if picker.hops else "",
            )
        )

    def add_picker(self, picker: Picker) -> str:
        name, ip = self.name(picker), self.ip
        key = self._port_key if picker.node_port else self._address_key
        draw = f"{key} . numgen random mod {picker.size}"
        masquerade = {
            Masquerade.NEVER: "",
            Masquerade.ALWAYS: _MARK,
            Masquerade.UNLESS_POD: f"{ip} saddr != @{self.prefix}pods {_MARK}",
            Masquerade.FROM_NODE: f"fib saddr type local {_MARK}",
        }[picker.masquerade]
        if not picker.ticketed:
            self._sets[name] = f"typeof {draw} : {ip} daddr . th dport;"
            return f"""
                {self.declare([f"{self.prefix}pods", name])}
                table {self.table} {{
                    chain {name} {{
                        {masquerade}
                        dnat {ip} to {draw} map @{name}
                    }}
                }}
            """
        # Here one choice feeds several lookups. It is kept as the target's *ticket* in the packet's
        # priority, the one scratch field that no network plugin has a claim on.
        ticket, client = f"{key} . meta priority", f"{ip} saddr . meta priority"
        maps = {
            name: f"typeof {ticket} : {ip} daddr . th dport;",
            f"{name}/tickets": f"typeof {draw} : meta priority;",
        }
        recall = remember = take_hop = ""
        if picker.affinity_seconds:
            # `numgen inc mod 1 offset N` is the constant N, which nft before 1.0.9 cannot concatenate.
            recall = "\n".join(
                f"meta priority set {key} . numgen inc mod 1 offset {slot} map @{name}/tickets"
                f" {client} @{AFFINITY_SET} goto {name}/deliver"
                for slot in range(picker.size)
            )
            remember = f"update @{AFFINITY_SET} {{ {client} timeout {picker.affinity_seconds}s }}"
        if picker.hops:
            maps[f"{name}/hops"] = f"typeof {ticket} : ct mark;"
            take_hop = f"ct mark set {ticket} map @{name}/hops meta mark set ct mark"
        self._sets |= maps
        return f"""
            {self.declare([f"{self.prefix}pods", AFFINITY_SET, *maps])}
            table {self.table} {{
                chain {name}/deliver {{
                    {remember}
                    {take_hop}
                    dnat {ip} to {ticket} map @{name}
                }}
                chain {name} {{
                    {masquerade}
                    {recall}
                    meta priority set {draw} map @{name}/tickets goto {name}/deliver
                }}
            }}
        """

    def delete_picker(self, picker: Picker) -> str:
        name = self.name(picker)
        chains = [name] + [f"{name}/deliver"] * picker.ticketed
        maps = [name] + [f"{name}/tickets"] * picker.ticketed + [f"{name}/hops"] * picker.hops
        return self.delete(chains, maps)

    def delete(self, chains: Sequence[str], sets: Sequence[str]) -> str:
        """Rules hold sets, and verdict maps hold chains, so the order matters."""
        return "".join(
            [f"flush chain {self.table} {name}\n" for name in chains]
            + [f"delete set {self.table} {name}\n" for name in sets]
            + [f"delete chain {self.table} {name}\n" for name in chains]
        )
