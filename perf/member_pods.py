"""How soon a member learns of a renumbered pod, and what that costs a node in a group of 200."""

import json
import os
import socket
import threading
import time
from contextlib import contextmanager

from edgeproxy.lab import cni, objects
from edgeproxy.lab.lookups import lookup
from edgeproxy.lab.network import Lab
from edgeproxy.lab.waiting import wait_for
from edgeproxy.site import filters
from edgeproxy.site.ip import MAX_TTL, MEMBER_PORT
from edgeproxy.site.pods import messages, statement
from edgeproxy.site.pods.exchange import Exchange, Timings
from tests.lab.loss import lossy
from tests.lab.site.group import Group, site_of

MEMBERS, PODS = 199, 110
_QUIET_SECONDS = 20


def measure(results, quick):
    _learning(results, 5 if quick else 20)
    _in_a_large_group(results)


def rows(table):
    table.alone("A member's renumbered pod is in DNS", "s", "renumbered/0", 3)
    table.alone("The same, at 20% loss each way", "s", "renumbered/20", 3)
    table.alone("In a group of 200, a node has heard all others after a start", "s", "pods-start-time", 3)
    table.alone("What it sends and receives for that", "KiB", "pods-start", 2048)
    table.alone("All others have heard of a change of its pods", "s", "pods-change-time", 3)
    table.alone("What it sends and receives for that", "KiB", "pods-change", 100)
    table.alone("What its own questions cost in a quiet minute", "KiB", "pods-quiet", 4)


def _learning(results, rounds):
    with Lab() as lab:
        shop = Group(lab, "shop", "a b")
        a, b = shop.nodes
        pod = cni.start_pod(b, "db")
        name = shop.service(pod, headless=True).name
        shop.start()
        shop.wait_until_acquainted()
        for percent in (0, 20):
            with lossy(a, percent):
                for turn in range(rounds):
                    cni.stop_pod(pod)
                    pod = cni.start_pod(b, "db", 10 + percent + turn)
                    began = time.monotonic()
                    wait_for(lambda: lookup(a, name) == pod.ip4, "the new address", 30)  # noqa: B023
                    results.add(time.monotonic() - began, "renumbered", percent)


def _in_a_large_group(results):
    """One real agent. The others run only its code for these messages, all in one thread."""
    with Lab() as lab:
        shop = Group(lab, "shop", "a")
        (a,), host = shop.nodes, shop.site.outsider("others")
        others = {f"n{n}": f"{shop.site.prefixes[0]}{n + (n >= 200)}" for n in range(20, 20 + MEMBERS)}
        host.ip(*(f"address add {address}/24 dev eth0" for address in others.values()))
        shop.source.apply(*_manifests(others))
        for number in range(PODS - 1):
            _write_result(a, number)
        a.nft(
            "table ip tally { counter both {}; "
            + "".join(
                f"chain {hook} {{ type filter hook {hook} priority 0;"
                f" udp sport {MEMBER_PORT} counter name both accept;"
                f" udp dport {MEMBER_PORT} counter name both; }}; "
                for hook in ("input", "output")
            )
            + "}"
        )

        def take_kib():
            listing = json.loads(a.run("nft", "-j", "reset", "counter", "ip", "tally", "both"))
            return listing["nftables"][-1]["counter"]["bytes"] / 1024

        with _standing_in(host, others, a.ip4) as (agents, first_asked):

            def have_heard(pods):
                return all(
                    len(each.statement_of("a") or b"") == pods * statement.RECORD.size for each in agents
                )

            shop.start()
            wait_for(lambda: {peer.pods for peer in site_of(a).peers} == {"believed"}, "all", 60, 0.1)
            results.add(time.monotonic() - first_asked[0], "pods-start-time")
            wait_for(lambda: have_heard(PODS - 1), "the others to hear")
            time.sleep(3)
            results.add(take_kib(), "pods-start")
            began = time.monotonic()
            _write_result(a, PODS - 1)
            wait_for(lambda: have_heard(PODS), "the others to hear")
            results.add(time.monotonic() - began, "pods-change-time")
            time.sleep(3)
            results.add(take_kib(), "pods-change")
            time.sleep(_QUIET_SECONDS)
            results.add(take_kib() * 60 / _QUIET_SECONDS, "pods-quiet")


def _manifests(others):
    for name, address in others.items():
        yield objects.node(name, "shop") | {
            "status": {"addresses": [{"type": "InternalIP", "address": address}]}
        }
    for pod in range(0, PODS, 10):
        yield objects.service(f"s{pod}", "None", annotations={"edgeproxy.io/probe": "false"})
        endpoints = [
            {
                "addresses": [f"10.1.{at}.{pod + 2}"],
                "nodeName": name,
                "targetRef": {"kind": "Pod", "name": f"p{pod}"},
            }
            for at, name in enumerate(others)
        ]
        yield objects.endpoint_slice(f"s{pod}", endpoints)


def _write_result(node, number):
    arguments = [["K8S_POD_NAMESPACE", "default"], ["K8S_POD_NAME", f"own-{number}"]]
    result = {"ips": [{"address": f"{node.pod_prefixes[0]}{number + 2}/24"}]}
    content = {"ifName": "eth0", "cniArgs": arguments, "result": result}
    (cni.folder_of(node) / str(number)).write_text(json.dumps(content))


@contextmanager
def _standing_in(host, others, address):
    """They ask `a` only when there is a reason. Their pods are all renumbered."""
    agents = {name: Exchange(name, os.urandom, Timings(turn=3600)) for name in others}
    first_asked, stop = [], threading.Event()
    for at, agent in enumerate(agents.values()):
        agent.say(statement.pack({("default", f"p{n}"): (f"10.1.{at}.{n + 3}",) for n in range(PODS)}), 0)
    by_tag = {statement.tag_of(name): name for name in others}

    def send(name, message, port):
        sock.sendmsg([message.encode()], filters.source_option(others[name]), 0, (address, port))

    def serve():
        asking = {}  # By nonce.
        while not stop.is_set():
            until = time.monotonic() + 0.02
            while (now := time.monotonic()) < until:
                try:
                    datagram, (_, port) = sock.recvfrom(2000)
                except TimeoutError:
                    break
                if ask := messages.read_ask(datagram):
                    first_asked.append(now)
                    name = by_tag[ask.asked]
                    agents[name].follow(["a"], now)
                    for tell in agents[name].answer("a", ask, True, now):
                        send(name, tell, port)
                elif (tell := messages.read_tell(datagram)) and agents[name := asking[tell.nonce]].asked_for(
                    tell
                ):
                    agents[name].hear("a", tell, now)
            for name, agent in agents.items():
                for _, ask in agent.due(now):
                    asking[ask.nonce] = name
                    send(name, ask, MEMBER_PORT)

    with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, MAX_TTL)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
        sock.bind(("", MEMBER_PORT))
        sock.settimeout(0.02)
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield agents.values(), first_asked
        finally:
            stop.set()
            thread.join()
