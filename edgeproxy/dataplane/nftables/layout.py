"""The chains, sets and maps of the Services table, as nft text. No I/O.

Everything but the base chains and the affinity set belongs to a generation, as backend.py explains.
docs/architecture.md draws the packet path, and docs/machines.md lists what old kernels and old releases of
nft cannot take.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from ipaddress import collapse_addresses, ip_network
from typing import NamedTuple

from edgeproxy.cluster.records import Family
from edgeproxy.dataplane.marks import Marks, all_but, bits_of
from edgeproxy.dataplane.model import Masquerade
from edgeproxy.dataplane.slots import BLOCK, blocks

TABLE = "edgeproxy"
AFFINITY_SET = "affinity"
MAX_AFFINITIES = 262144  # Pairs of client and endpoint. Past it, further clients are served without affinity.

# Ahead of kube-proxy's chains, at -100 and 100: the first translation of a flow is the one that counts.
HOOKS = {"prerouting": -110, "output": -110, "postrouting": 90}

# A frontend's N targets fill the *slots* 0 to N-1, and each new flow takes a random slot. The slot's number
# is put in the packet's priority, the one scratch field that no network plugin uses, and looked up from
# there. A direct lookup would need a plain integer in a map's key, and the host's nft 0.9.8 aborts on that.
FIRST_SLOT = 0xED9E0000  # A traffic class that nobody is likely to have made.


def _slot_key(slot: int) -> str:
    return "{:x}:{:x}".format(*divmod(FIRST_SLOT + slot, 1 << 16))


# A large picker's last block may be partly empty, so it tries this often, and then takes a slot of the full
# blocks. Under half of all slots are empty, so no target falls short of its share by more than 0.4%.
_TRIES = 8

_HOP = "hop"
# wg-quick drops packets for its link's address that did not come through that link, unless this node is their
# source. A TCP reset has the Service's address as its source, so there a refusal is sent as ICMP.
_REFUSE_IN_A_VPN = 'meta oifkind "wireguard" reject; meta oifkind "tun" reject'


def nft_family(family: Family) -> str:
    return "ip6" if family == 6 else "ip"


def hop_set(bit: int) -> str:
    """The set of the endpoint IDs whose hop has this bit in its mark. The name lacks the generation."""
    return f"{_HOP}/{bit:#x}"


def slot_map(stem: str, block: int) -> str:
    """The map from one block of slots to endpoint IDs."""
    return f"{stem}/slots-{block}"


class Picker(NamedTuple):
    """A load-balancing chain, with its maps: it picks one of `size` slots and translates the flow to it.

    Frontends that agree in all these fields share one picker, and differ only in its maps' elements. So
    more Services mean more elements, but no more chains or rules.
    """

    node_port: bool  # Its maps' keys have no address.
    outside: bool  # It serves `Frontend.outside`.
    masquerade: Masquerade
    size: int  # Above one block it is rounded up to whole blocks, so that few changes need another picker.
    affinity_seconds: int
    hops: bool

    @property
    def uses_ids(self) -> bool:
        return bool(self.affinity_seconds or self.hops)

    @property
    def sharing(self) -> "Picker":
        """Pickers that agree in this share their maps, so a frontend passes between them without moving.

        Large ones do so whatever their size. Small ones do not, because adding an element costs the kernel
        time for each rule that uses the map.
        """
        return self._replace(size=0) if self.size > BLOCK else self


# Between them, these use every kind of rule that a picker can have.
SAMPLE_PICKERS = [
    Picker(node_port, False, masquerade, 2, affinity_seconds, hops=bool(affinity_seconds))
    for node_port, masquerade, affinity_seconds in (
        (False, Masquerade.UNLESS_POD, 0),
        (True, Masquerade.FROM_NODE, 60),
    )
]


class Layout:
    def __init__(self, family: Family, generation: int, marks: Marks, table: str = TABLE) -> None:
        self.marks = marks
        self.ip = nft_family(family)
        self.table_name, self.table = table, f"{self.ip} {table}"
        self.prefix = f"g{generation}/"
        self._loopback = "::1" if family == 6 else "127.0.0.0/8"
        self._port_key = port = "meta l4proto . th dport"
        self._address_key = vip = f"{self.ip} daddr . {port}"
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
            f"{g}gateways": f"typeof {source};",
            f"{g}hairpins": f"typeof {source} . {self.ip} daddr;",
            f"{g}not-for-node": f"typeof {vip};",
            f"{g}guarded": f"typeof {vip};",
            f"{g}allowed": f"typeof {self._allowed_key}; flags interval;",
            f"{g}addresses": f"typeof {vip} : verdict;",
            f"{g}node-ports": f"typeof {port} : verdict;",
            f"{g}outside-addresses": f"typeof {vip} : verdict;",
            f"{g}outside-node-ports": f"typeof {port} : verdict;",
        } | {g + hop_set(bit): "typeof meta priority;" for bit in bits_of(marks.hop_mask)}

    def declare(self, names: Iterable[str]) -> str:
        """Makes these sets and maps if they are missing, and known to the rest of the script."""
        kinds = {name: "map" if " : " in self._sets[name] else "set" for name in names}
        return "".join(
            f"add {kind} {self.table} {name} {{ {self._sets[name]} }}\n" for name, kind in kinds.items()
        )

    def verdict_maps(self) -> dict[str, tuple[str, ...]]:
        """Their names, and the types that their keys are made of."""
        port, address = ("inet_proto", "inet_service"), "ipv6_addr" if self.ip == "ip6" else "ipv4_addr"
        return {
            name: (address, *port) if declaration.startswith(f"typeof {self._address_key}") else port
            for name, declaration in self._sets.items()
            if declaration.endswith(": verdict;")
        }

    def skeleton(self, pod_cidrs: Sequence[str]) -> str:
        g, ip, vip, port = self.prefix, self.ip, self._address_key, self._port_key
        to_node = f"fib daddr type local {ip} daddr != {self._loopback} {ip} daddr != @{g}gateways"
        pods = ", ".join(map(str, collapse_addresses(map(ip_network, pod_cidrs))))  # type: ignore[type-var]
        masquerade = hex(self.marks.masquerade)
        return f"""
            {self.declare(name for name in self._sets if not name.startswith(g + _HOP))}
            {f"add element {self.table} {g}pods {{ {pods} }}" if pods else ""}
            table {self.table} {{
                chain {g}refuse {{
                    {_REFUSE_IN_A_VPN}
                    meta l4proto tcp reject with tcp reset
                    reject
                }}
                chain {g}guard {{
                    {self._allowed_key} != @{g}allowed drop
                }}
                chain {g}services {{
                    {vip} vmap @{g}addresses
                    {ip} daddr @{g}cluster-ips goto {g}refuse
                    {to_node} {port} vmap @{g}node-ports
                }}
                chain {g}outside {{
                    {vip} vmap @{g}outside-addresses
                    {vip} vmap @{g}addresses
                    {to_node} {port} vmap @{g}outside-node-ports
                    goto {g}services
                }}
                chain {g}prerouting {{
                    {vip} @{g}guarded jump {g}guard
                    {ip} saddr @{g}pods goto {g}services
                    goto {g}outside
                }}
                chain {g}output {{
                    {vip} @{g}not-for-node accept
                    {vip} @{g}guarded jump {g}guard
                    goto {g}services
                }}
                chain {g}postrouting {{
                    meta priority & ffff:0 == {_slot_key(0)} meta priority set none
                    meta mark & {masquerade} != 0 ct status dnat meta mark set meta mark ^ {masquerade} masquerade fully-random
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
        """That of the chain where a flow enters it."""
        return "".join(
            (
                f"{self.prefix}pick-{picker.size or 'many'}",
                "-node-port" if picker.node_port else "",
                "-outside" if picker.outside else "",
                f"-masquerade-{picker.masquerade.value}",
                f"-sticky-{picker.affinity_seconds}" if picker.affinity_seconds else "",
                "-hops" if picker.hops else "",
            )
        )

    def stem(self, picker: Picker) -> str:
        """The name of the map that leads to its targets. Its other maps' and chains' names begin with it."""
        return self.name(picker.sharing)

    def chains(self, picker: Picker) -> list[str]:
        stem = self.stem(picker)
        recalls = [
            f"{stem}/recall-{n}" for n in range(len(blocks(picker.size)) if picker.affinity_seconds else 0)
        ]
        return [
            self.name(picker),
            *recalls,
            *[f"{self.name(picker)}/find", f"{stem}/deliver"] * picker.uses_ids,
        ]

    def maps(self, picker: Picker) -> list[str]:
        stem = self.stem(picker)
        return [stem, *(slot_map(stem, n) for n in range(len(blocks(picker.size)) if picker.uses_ids else 0))]

    def add_picker(self, picker: Picker, existing: Container[str] = ()) -> Iterator[str]:
        """Scripts of bounded size that make it, less the chains that exist."""
        ip, (stem, *slot_maps) = self.ip, self.maps(picker)
        key = f"{self._port_key if picker.node_port else self._address_key} . meta priority"
        self._sets[stem] = f"typeof {key} : {ip} daddr . th dport;"
        self._sets |= dict.fromkeys(slot_maps, f"typeof {key} : meta priority;")
        mark = f"meta mark set meta mark | {self.marks.masquerade:#x}"
        rules = {
            Masquerade.NEVER: [],
            Masquerade.ALWAYS: [mark],
            Masquerade.UNLESS_POD: [f"{ip} saddr != @{self.prefix}pods {mark}"],
            Masquerade.FROM_NODE: [f"fib saddr type local {mark}"],
        }[picker.masquerade]
        sizes = [picker.size] * _TRIES + [picker.size - BLOCK] if picker.size > BLOCK else [picker.size]
        take_slot = [f"meta priority set numgen random mod {size} offset {FIRST_SLOT}" for size in sizes]
        translate = f"dnat {ip} to {key} map @{stem}"
        if not picker.uses_ids:
            rules += [f"{each} {translate}" for each in take_slot]
            yield self._chain(self.name(picker), rules, [f"{self.prefix}pods", stem])
            return

        # Affinity and hops need a name for the target that, unlike its slot, stays the same when other
        # targets come and go. So the slot is first exchanged for the target's endpoint ID. A rule whose
        # map lacks the slot does nothing.
        deliver, client = f"{stem}/deliver", f"{ip} saddr . meta priority"
        if deliver not in existing:
            remember = f"update @{AFFINITY_SET} {{ {client} timeout {picker.affinity_seconds}s }}"
            flagged = self.prefix + hop_set(self.marks.hop_flag)
            steps = [remember] * bool(picker.affinity_seconds)
            steps += [f"meta priority @{flagged} jump {self.prefix}{_HOP}"] * picker.hops
            yield self._hop_chain() * picker.hops + self._chain(
                deliver, [*steps, translate], [AFFINITY_SET, stem]
            )
        for block, name in enumerate(slot_maps if picker.affinity_seconds else ()):
            # These rules look the client up with each slot's ID in turn.
            recall = f"{stem}/recall-{block}"
            rules.append(f"jump {recall}")
            if recall not in existing:
                tries = [
                    f"meta priority set {_slot_key(block * BLOCK + slot)} meta priority set {key} map @{name}"
                    f" {client} @{AFFINITY_SET} goto {deliver}"
                    for slot in range(min(picker.size, BLOCK))
                ]
                yield self._chain(recall, tries, [AFFINITY_SET, name])
        find = f"{self.name(picker)}/find"
        yield self._chain(
            find, [f"meta priority set {key} map @{name} goto {deliver}" for name in slot_maps], slot_maps
        )
        yield self._chain(
            self.name(picker), rules + [f"{each} jump {find}" for each in take_slot], [f"{self.prefix}pods"]
        )

    def _chain(self, name: str, rules: Iterable[str], sets: Iterable[str]) -> str:
        body = "\n".join(rules)
        return f"{self.declare(sets)}table {self.table} {{\nchain {name} {{\n{body}\n}}\n}}\n"

    def _hop_chain(self) -> str:
        """Marks a flow and its first packet with the hop of the chosen endpoint.

        A mark taken from a map would overwrite other programs' bits. So each of our bits is set by a rule
        of its own, if the endpoint's ID is in that bit's set.
        """
        chain, others = f"{self.table} {self.prefix}{_HOP}", hex(all_but(self.marks.hop_mask))
        sets = {self.prefix + hop_set(bit): hex(bit) for bit in bits_of(self.marks.hop_mask)}
        rules = [f"ct mark set ct mark & {others} meta mark set meta mark & {others}"] + [
            f"meta priority @{name} ct mark set ct mark | {bit} meta mark set meta mark | {bit}"
            for name, bit in sets.items()
        ]
        emptied = f"add chain {chain}\nflush chain {chain}\n"
        return self.declare(sets) + emptied + "".join(f"add rule {chain} {rule}\n" for rule in rules)

    def delete(self, chains: Sequence[str], sets: Sequence[str]) -> str:
        """Rules refer to sets, and verdict maps to chains. Nothing can be deleted while it is referred to."""
        return "".join(
            [f"flush chain {self.table} {name}\n" for name in chains]
            + [f"delete set {self.table} {name}\n" for name in sets]
            + [f"delete chain {self.table} {name}\n" for name in chains]
        )
