"""The nftables renderer, against a model of the kernel's sets. tests/lab/services has the real kernel."""

import random
import re
import socket
import sys
from functools import partial

import pytest
from msgspec import structs

from edgeproxy.dataplane.iptables.tree import Tree
from edgeproxy.dataplane.marks import DEFAULT_MARKS
from edgeproxy.dataplane.model import Balance, Frontend, Masquerade, Target, Verdict, Vip
from edgeproxy.dataplane.nftables import elements
from edgeproxy.dataplane.nftables.elements import Generation
from edgeproxy.dataplane.nftables.layout import FIRST_SLOT, Layout
from edgeproxy.dataplane.slots import BLOCK

VIP = Vip(4, "10.96.0.1", "tcp", 80)


def key_of(vip):
    return socket.inet_aton(vip.address) + bytes([6, 0, 0, 0]) + vip.port.to_bytes(2) + bytes(2)


class Table:
    """It refuses what the kernel does: a missing name, a missing element, and a second value for a key."""

    def __init__(self, max_elements=elements.MAX_ELEMENTS_AT_ONCE):
        self.max_elements = max_elements
        self.generation = Generation(Layout(4, 1, DEFAULT_MARKS), partial(socket.inet_pton, socket.AF_INET))
        self.sets, self.chains, self.frontends = {}, {}, {}
        self.written = 0  # Elements and rules.
        self.run(self.generation.layout.skeleton(()))

    def run(self, script):
        for name in re.findall(r"add (?:set|map) ip edgeproxy (\S+)", script):
            self.sets.setdefault(name, {})
        for name in re.findall(r"add chain ip edgeproxy (\S+)", script):
            self.chains[name] = ""
        for name, body in re.findall(r"chain (\S+) \{\n(.*?)\n *\}\n", script, re.DOTALL):
            assert name not in self.chains
            self.chains[name] = body
            self.written += body.count("\n") + 1
        for kind, name in re.findall(r"delete (set|chain) ip edgeproxy (\S+)", script):
            assert not (self.sets if kind == "set" else self.chains).pop(name) or kind == "chain"
        for body in self.chains.values() if "delete" in script else [script]:
            assert set(re.findall(r"@(\S+)", body)) <= self.sets.keys()
            assert set(re.findall(r"(?:goto|jump) (\S+)", body)) <= self.chains.keys()

    def steps(self, wanted):
        changes = [(self.frontends.get(vip), new) for vip, new in wanted.items()]
        for step in self.generation.transactions(changes, self.max_elements):
            if isinstance(step, str):
                self.run(step)
                continue
            self.written += step.size
            assert step.size <= self.max_elements + 20 * BLOCK
            for name, members in step.deleted.items():
                for key in members:
                    del self.sets[name][key]
            for name, members in step.added.items():
                for key, value in members.items():
                    assert self.sets[name].setdefault(key, value) == value
            yield
        self.frontends = {vip: each for vip, each in (self.frontends | wanted).items() if each}
        for picker in self.generation.unused_pickers():
            self.run(self.generation.deletion_of(picker))
            self.generation.forget(picker)

    def write(self, *frontends):
        self.written = 0
        list(self.steps({each.vip: each for each in frontends}))
        return self

    def outcomes(self, vip, verdicts="g1/addresses"):
        """For each slot that a new flow may take: its address, port and hop, and its endpoint ID."""
        verdict = self.sets[verdicts].get(key_of(vip), "")
        if "pick" not in verdict:
            return []
        picker = self.chains[verdict.removeprefix("goto ")]
        sizes = [int(size) for size in re.findall(r"random mod (\d+)", picker)]
        if find := re.search(r"jump (\S+/find)", picker):
            picker = self.chains[find[1]]
        maps, found = set(re.findall(r"map @(\S+)", picker)), []
        for slot in range(sizes[0]):
            key = key_of(vip) + (FIRST_SLOT + slot).to_bytes(4, sys.byteorder)
            filled = [self.sets[name][key] for name in maps if key in self.sets[name]]
            if not filled and slot >= sizes[-1]:  # The last try must not miss.
                continue
            (target,), endpoint_id = filled, None
            if deliver := re.search(r"goto (\S+)", picker):
                name = re.search(r"map @(\S+)", self.chains[deliver[1]])[1]
                endpoint_id, target = target, self.sets[name][key_of(vip) + target]
            bits = [name for name in self.sets if "/hop/" in name and endpoint_id in self.sets[name]]
            hop = DEFAULT_MARKS.hop_of(sum(int(name.rpartition("/")[2], 16) for name in bits))
            found.append(((socket.inet_ntoa(target[:4]), int.from_bytes(target[4:6]), hop), endpoint_id))
        return found

    def reached(self, vip, verdicts="g1/addresses"):
        return sorted(target for target, _ in self.outcomes(vip, verdicts))


def target(number, hop=0):
    return Target(f"10.244.{number // 256}.{number % 256}", 8080, hop, local=number % 50 == 0)


def frontend(numbers, affinity=0, vip=VIP, hop=0, name="web"):
    action = Balance(tuple(target(each, hop * (each % 3)) for each in numbers), Masquerade.ALWAYS, affinity)
    return Frontend(vip, ("ns", name), "", action if numbers else Verdict.REFUSE, is_cluster_ip=True)


def places(action):
    return sorted((each.address, each.port, each.hop) for each in getattr(action, "targets", ()))


def histories(seed):
    """Changes at two VIPs, mostly small ones, of sizes on both sides of the edges of blocks."""
    chance, numbers = random.Random(seed), []
    options = {"affinity": chance.choice((0, 60)), "hop": chance.choice((0, 1))}
    vips = VIP, VIP._replace(port=81)
    for _ in range(14):
        if not numbers or chance.random() < 0.3:
            numbers = chance.sample(range(600), chance.choice((0, 1, 3, 3, BLOCK, BLOCK + 1, 2 * BLOCK + 1)))
        if chance.random() < 0.3:
            options |= chance.choice(
                ({"affinity": 60}, {"affinity": 0}, {"hop": 1}, {"name": chance.choice("ab")})
            )
        came = chance.sample(range(600), chance.randrange(3))
        numbers = list(dict.fromkeys(came + [each for each in numbers if chance.random() > 0.01]))
        new = frontend(numbers, vip=chance.choice(vips), **options)
        outside = chance.choice((None, Verdict.DROP, new.action, frontend(numbers[1:], **options).action))
        yield {new.vip: structs.replace(new, outside=outside) if chance.random() < 0.9 else None}
    yield from ({vip: None} for vip in vips)


@pytest.mark.parametrize("seed", range(12))
def test_wherever_a_change_is_cut_flows_reach_old_or_new_targets_and_nothing_stays_behind(seed):
    table = Table(max_elements=1)  # Cut at every place where it may be.
    for change in histories(seed):
        ((vip, new),) = change.items()
        old = table.frontends.get(vip)
        allowed = {place for each in (old, new) if each for place in places(each.action)}
        for _ in table.steps(change):
            assert set(table.reached(vip)) <= allowed
        for each in table.frontends.values():
            assert table.reached(each.vip) == places(each.action)
            assert table.reached(each.vip, "g1/outside-addresses") == places(each.outside)
        own = {
            t.address for f in table.frontends.values() for b in f.balances() for t in b.targets if t.local
        }
        assert {socket.inet_ntoa(key[:4]) for key in table.sets["g1/hairpins"]} == own
        for transaction in table.generation.expected(table.frontends.values()):
            assert all(each.items() <= table.sets[name].items() for name, each in transaction.added.items())
    assert not any(table.sets.values())
    assert not [name for name in (*table.sets, *table.chains) if "pick" in name]


def shares(chains, name, share=1.0):
    """Each destination that a new client of an iptables chain may reach, with its chance."""
    for rule in chains[name]:
        if (
            "--rcheck" in rule
            or "-g " in rule
            or not (to := re.search(r"-j (DNAT .* |EDGEPROXY-[BT]-)\S+$", rule))
        ):
            continue
        taken = share * float(found[1] if (found := re.search(r"--probability (\S+)", rule)) else 1)
        share -= taken
        last = to[0].split()[-1]
        yield from [(last, taken)] if "DNAT" in rule else shares(chains, last, taken)


@pytest.mark.parametrize("seed", range(12))
def test_on_iptables_the_same_changes_give_each_target_an_equal_share(seed):
    tree, frontends = Tree(4, (), DEFAULT_MARKS), {}
    kernel = tree.all_chains()
    for change in histories(seed):
        ((vip, new),) = change.items()
        written, deleted = tree.apply([(frontends.get(vip), new)])
        frontends |= change
        kernel = {name: rules for name, rules in (kernel | written).items() if name not in deleted}
        assert kernel == tree.all_chains()
        assert (
            set(re.findall(r"-[jg] (EDGEPROXY\S+)", " ".join(map(" ".join, kernel.values()))))
            <= kernel.keys()
        )
        if new:
            own = tree.chains_of(new)
            assert own.items() <= kernel.items()
            entry = next(name for name in own if "-F-" in name)
            wanted, found = places(new.outside or new.action), sorted(shares(kernel, entry))
            assert [name for name, _ in found] == sorted(f"{address}:{port}" for address, port, _ in wanted)
            assert all(share == pytest.approx(1 / len(wanted), 1e-4) for _, share in found)
    assert kernel == Tree(4, (), DEFAULT_MARKS).all_chains()


@pytest.mark.parametrize(("affinity", "hop"), [(0, 0), (60, 0), (0, 1)])
def test_one_pod_of_thousands_is_a_small_write_on_both_back_ends(affinity, hop):
    numbers = list(range(4000))
    old = frontend(numbers, affinity, hop=hop)
    table, tree = Table().write(old), Tree(4, (), DEFAULT_MARKS)
    tree.apply([(None, old)])
    for changed in (numbers[1:], [5000, *numbers[1:]], [5000, *numbers], numbers[:-2]):
        new = frontend(changed, affinity, hop=hop)
        assert table.write(new).written < 25
        assert sum(map(len, tree.apply([(old, new)])[0].values())) < 5 * BLOCK
        old = new
    assert table.reached(VIP) == places(old.action)


@pytest.mark.parametrize("size", [3, 3 * BLOCK])
def test_an_endpoint_keeps_its_id_while_it_stays_and_shares_it_among_frontends(size):
    other = VIP._replace(address="192.0.2.1")
    table = Table().write(frontend(range(size), 60), frontend(range(size), 60, other))
    before = dict(table.outcomes(VIP))
    assert before == dict(table.outcomes(other))
    assert len(set(before.values())) == size
    for numbers in (range(1, size), range(size)):
        table.write(frontend(numbers, 60), frontend(numbers, 60, other))
    assert [place for place, _ in before.items() - dict(table.outcomes(VIP)).items()] == [
        ("10.244.0.0", 8080, 0)
    ]


def test_a_client_is_looked_for_under_every_slot():
    for size in (2, BLOCK, 2 * BLOCK + 1):
        table = Table().write(frontend(range(size), 60))
        picker = table.chains[table.sets["g1/addresses"][key_of(VIP)].removeprefix("goto ")]
        recalls = "\n".join(table.chains[name] for name in re.findall(r"jump (\S+)", picker))
        tried = re.findall(r"priority set ed9e:(\w+) .* map @(\S+)", recalls)
        keys = [
            (key_of(VIP) + (FIRST_SLOT + int(slot, 16)).to_bytes(4, sys.byteorder), name)
            for slot, name in tried
        ]
        assert len({key for key, name in keys if key in table.sets[name]}) == size


def test_a_rewrite_tells_apart_unrouted_pods_that_have_one_address():
    same_address = Balance(tuple(Target("172.17.0.2", 8080, hop) for hop in range(8)), Masquerade.ALWAYS, 60)
    wanted = Frontend(VIP, ("ns", "web"), "", same_address)
    old, new = Table().write(wanted), Table()
    (to_targets,) = [each for name, each in old.sets.items() if "-sticky-" in name and name.count("/") == 1]
    hops = {endpoint_id: place[2] for place, endpoint_id in old.outcomes(VIP) if place[2]}
    new.generation.inherit_ids([wanted], sorted(to_targets.items()), hops)
    assert new.write(wanted).outcomes(VIP) == old.outcomes(VIP)


def test_more_services_add_no_chain():
    def chains(count):
        return (
            Table().write(*(frontend([n, n + 1], 60, VIP._replace(port=n)) for n in range(1, count))).chains
        )

    assert chains(2) == chains(200)


def test_source_ranges_and_verdicts():
    guarded = Frontend(
        VIP, ("ns", "web"), "", Verdict.DROP, Verdict.IGNORE, ("10.0.0.0/8",), ignores_node=True
    )
    key = key_of(VIP)
    assert {name: each for name, each in Table().write(guarded).sets.items() if each} == {
        "g1/addresses": {key: "drop"},
        "g1/outside-addresses": {key: "accept"},
        "g1/not-for-node": {key: b""},
        "g1/guarded": {key: b""},
        "g1/allowed": {(key + b"\x0a\0\0\0", key + b"\x0a\xff\xff\xff"): b""},
    }
