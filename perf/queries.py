"""DNS, as the Python process answers it, under dnsperf from a pod."""

import random
import re
import signal
import time

from edgeproxy.lab import objects
from edgeproxy.lab.lookups import DNS_ADDRESS, lookup
from edgeproxy.lab.waiting import wait_equal, wait_for
from perf import usage, workload
from perf.bench import OURS, PEER, SIDES
from tests.lab.restarts import supervised

_SEARCH = ("default.svc.cluster.local", "svc.cluster.local", "cluster.local")
_LATENCY = re.compile(r"^> \w+ \S+ \w+ ([\d.]+)$", re.MULTILINE)
_CUT = """table ip cut {
    chain output { type filter hook output priority 0; tcp dport 6443 reject with tcp reset; }
}"""
_NO_KERNEL = ("--dns-kernel", "off")
_LOST_SECONDS = 2.0  # What a query without an answer counts as.
_LOOKUPS = 600
_NEW_NAMES = 400_000
_FLOOD_NAMES = 10_000
_P99_TURNS, _LOADED_TURNS = 5, 2  # In each round.
# The hypervisor can stop the machine for longer than any answer takes.
_MAX_STOLEN_SECONDS, _TRIES = 0.03, 5


def _write(bench, label, names):
    path = bench.lab.folder / f"{label}.queries"
    path.write_text("".join(f"{name} {kind}\n" for name in names for kind in ("A", "AAAA")))
    return path


def as_a_pod_asks(bench):
    """Equal parts of `svc`, `svc.namespace` and outside names, each walking the search list."""
    chance, names = random.Random(1), []
    for _ in range(_LOOKUPS // 3):
        near, far = (f"svc-{chance.randrange(bench.size)}" for _ in range(2))
        outside = f"host-{chance.randrange(200)}.example.com"
        names += [f"{near}.{_SEARCH[0]}", *(f"{far}.default.{each}" for each in _SEARCH[:2])]
        names += [*(f"{outside}.{each}" for each in _SEARCH), outside]
    return _write(bench, "mixed", names)


def _never_seen(bench):
    prefix = random.randbytes(3).hex()
    return _write(
        bench, "new", (f"{prefix}{number}.example.com.{_SEARCH[number % 3]}" for number in range(_NEW_NAMES))
    )


def _never_asked(bench):
    """Services' names, each in a mix of upper and lower case that no query has had."""
    names = (f"svc-{number % bench.size}.{_SEARCH[0]}" for number in range(_NEW_NAMES // 2))
    path = bench.lab.folder / "positive.queries"
    spelt = ("".join(each.upper() if random.getrandbits(1) else each for each in name) for name in names)
    path.write_text("".join(f"{name} A\n" for name in spelt))
    return path


def _dnsperf(queries, *flags):
    return ("dnsperf", "-s", DNS_ADDRESS, "-d", queries, "-t", "2", *flags)


def _at_full_speed(bench, side, server, queries, *flags):
    """Queries per CPU second, queries per second, and the mean wait."""
    before = usage.cpu_seconds(server)
    output = bench.clients[side].run(*_dnsperf(queries, "-l", "2", *flags))
    if "SERVFAIL" in output or "REFUSED" in output:
        raise RuntimeError(f"{side} failed some queries:\n{output}")
    completed, rate, wait = (
        float(re.search(rf"{label}: +([\d.]+)", output)[1])
        for label in ("Queries completed", "Queries per second", r"Average Latency \(s\)")
    )
    return completed / (usage.cpu_seconds(server) - before), rate, wait


def _per_cpu_second(*arguments):
    return _at_full_speed(*arguments)[0]


def _waits(output):
    """Of every query, in rising order."""
    lost = max(output.count("[Timeout]"), output.count("\n> T "))
    return sorted([*map(float, _LATENCY.findall(output)), *[_LOST_SECONDS] * lost])


def _undisturbed(bench, take, *arguments):
    """The waits of the first sample that lost a query or had little time stolen, or else of the last."""
    for _ in range(_TRIES):
        waits, stolen = take(bench, *arguments)
        if stolen <= _MAX_STOLEN_SECONDS or waits[-1] >= _LOST_SECONDS:
            break
        bench.results.say(f"  the hypervisor took {stolen:.2f} s from a sample")
    return waits


def _at_a_steady_rate(bench, side, queries, rate):
    stolen = usage.stolen_seconds()
    # The lines go to a file, since a reader at the end of a pipe would compete for a processor.
    asking = bench.clients[side].start("dnsperf", *_dnsperf(queries, "-l", "1", "-Q", str(rate), "-v"))
    asking.popen.wait()
    return _waits(asking.output()), usage.stolen_seconds() - stolen


def _add_p99(bench, name, side, queries, rate):
    waits = _undisturbed(bench, _at_a_steady_rate, side, queries, rate)
    bench.results.add(waits[len(waits) * 99 // 100], name, side)
    bench.results[f"dns-lost/{side}"].append(waits.count(_LOST_SECONDS))


def load(bench, side):
    """A second of pods' lookups, as fast as they are answered."""
    _ask(bench, side, as_a_pod_asks(bench), "-l", "1")


def flood(bench, side):
    """So many different names that every cache fills: those of denials, and those of outside answers."""
    names = (f"flood-{number}.example.com" for number in range(_FLOOD_NAMES))
    walked = (f"{name}{suffix}" for name in names for suffix in (f".{_SEARCH[0]}", ""))
    _ask(bench, side, _write(bench, "flood", walked), "-n", "1")


def _ask(bench, side, queries, *flags):
    output = bench.clients[side].run(*_dnsperf(queries, *flags))
    if "NOERROR" not in output or "NXDOMAIN" not in output:
        raise RuntimeError(f"{side} did not answer:\n{output}")


def rates_and_latency(bench):
    add, mixed = bench.results.add, as_a_pod_asks(bench)
    outside = _write(bench, "outside", (f"host-{number}.example.com" for number in range(200)))
    agent = bench.running_agent("nftables", *_NO_KERNEL)
    bench.wipe(PEER)
    bench.hold_dns_address()
    echo_program = bench.compile("echo")
    for _ in range(bench.rounds):
        echo = bench.nodes[PEER].start("echo", echo_program, DNS_ADDRESS)
        wait_for(lambda: lookup(bench.clients[PEER], "any", timeout=0.1) == "NOERROR", "the echo")
        add(_per_cpu_second(bench, PEER, echo, mixed), "dns-mixed", "echo")
        echo.kill()
        servers = {OURS: agent, PEER: bench.start_coredns()}
        for side in SIDES:
            for warming in (mixed, outside):
                bench.clients[side].run(*_dnsperf(warming, "-n", "1", "-q", "10"))
        for side, server in servers.items():
            figures = _at_full_speed(bench, side, server, mixed)
            for name, figure in zip(("dns-mixed", "dns-rate", "dns-full-wait"), figures, strict=True):
                add(figure, name, side)
        for side, server in servers.items():
            add(_per_cpu_second(bench, side, server, outside), "dns-outside", side)
        for side in SIDES * _P99_TURNS:
            _add_p99(bench, "dns-p99", side, mixed, 2000)
        for side in SIDES * _LOADED_TURNS:
            _add_p99(bench, "dns-loaded-p99", side, mixed, 15_000)
        new, positive = _never_seen(bench), _never_asked(bench)
        for side, server in servers.items():
            add(_per_cpu_second(bench, side, server, new, "-n", "1"), "dns-new", side)
            add(_per_cpu_second(bench, side, server, positive, "-n", "1"), "dns-positive", side)
        servers[PEER].kill()
    agent.kill()


def _slowest_in_a_relist(bench, queries):
    """A restarted API server has forgotten the agent's version, so the agent must list everything again."""
    api, node, client = bench.api, bench.nodes[OURS], bench.clients[OURS]
    client.run(*_dnsperf(queries, "-n", "1", "-q", "10"))
    node.nft(_CUT)
    api.apply(objects.service("witness", "10.96.9.9"), workload.endpoint_slice(0, "fresh"))
    api.apiserver.kill()
    api.start_apiserver()
    bench.settle()
    before = usage.stolen_seconds()
    asking = client.start("dnsperf", *_dnsperf(queries, "-l", "300", "-Q", "1000", "-v"))
    node.nft("delete table ip cut")
    bench.until_served(OURS, 0, "fresh")
    wait_for(lambda: lookup(client, "witness") == "10.96.9.9", "the Services' list", 60, 0.2)
    node.nft("add chain ip edgeproxy tampering")  # The agent answers with a rewrite, which removes it.
    wait_for(
        lambda: node.attempt("nft", "--check", "flush chain ip edgeproxy tampering").returncode,
        "a rewrite",
        60,
        0.5,
    )
    asking.popen.send_signal(signal.SIGINT)
    asking.popen.wait()
    stolen = usage.stolen_seconds() - before
    api.delete(objects.service("witness"))
    bench.time_a_change(OURS, 0, "usual")
    return _waits(asking.output()), stolen


def during_a_relist(bench):
    mixed, agent = as_a_pod_asks(bench), bench.running_agent("nftables", *_NO_KERNEL)
    for _ in range(bench.rounds):
        bench.results.add(_undisturbed(bench, _slowest_in_a_relist, mixed)[-1], "dns-relist", OURS)
    agent.stop()
    _after_a_kill(bench)


def _after_a_kill(bench):
    def until_resolving():  # Over TCP, which only the process answers.
        wait_equal(
            lambda: lookup(bench.clients[OURS], "svc-0", tcp=True, timeout=0.05), workload.cluster_ip(0)
        )

    supervisor = bench.start_proxy(OURS, program=supervised.PROGRAM)
    for _ in range(bench.rounds):
        until_resolving()
        bench.settle()
        killed_at = supervised.kill_worker(supervisor)
        until_resolving()
        bench.results.add(time.monotonic() - killed_at, "dns-crash", OURS)
    supervisor.stop()
