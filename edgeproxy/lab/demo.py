"""The demo: a shop and a factory, and what their pods get when they ask."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

import click

from edgeproxy.cluster.records import EndpointSlice
from edgeproxy.lab import cni, demo_nat, objects
from edgeproxy.lab.lookups import DNS_ADDRESS, lookup
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.netns import Process
from edgeproxy.lab.network import Lab, Node, Pod
from edgeproxy.lab.traffic import who_answers
from edgeproxy.lab.waiting import wait_equal, wait_for
from edgeproxy.runtime.config import CACHE_FILE
from edgeproxy.runtime.errors import FatalError
from edgeproxy.sources.cache.file import CacheFile, Header

_NODES = {"shop-1": "shop", "shop-2": "shop", "factory-1": "factory"}
_SERVICES = {  # Address, and scope.
    "web": ("10.96.0.20", None),
    "till": ("10.96.0.21", "node"),
    "peers": ("None", None),
}
_PATIENCE_SECONDS = 10


class _Demo:
    def __init__(self, lab: Lab) -> None:
        self.wrong = 0
        self.sites = {name: lab.site(name) for name in ("shop", "factory")}
        self.nodes = {name: self.sites[site].node(name) for name, site in _NODES.items()}
        self.servers = {name: cni.start_pod(node, f"web@{name}") for name, node in self.nodes.items()}
        self.clients = {name: self.nodes[name].pod(f"client@{name}") for name in ("shop-1", "factory-1")}
        self.cluster = ManifestFolder(lab.folder / "cluster")
        self.cluster.apply(
            *(objects.node(node, _NODES[name]) for name, node in self.nodes.items()),
            *(objects.service(name, address, scope=scope) for name, (address, scope) in _SERVICES.items()),
        )
        self.publish(*self.nodes)
        self._wait_until_ready([node.start_agent(*self.cluster.agent_flags) for node in self.nodes.values()])

    def publish(self, *nodes: str) -> None:
        pods = [self.servers[name] for name in nodes]
        self.cluster.apply(*(objects.endpoint_slice(name, pods) for name in _SERVICES))

    def request(self, client: str, service: str, *nodes: str) -> None:
        def observe() -> str:
            address = lookup(self.clients[client], service, timeout=0.3)
            if not address[0].isdigit():
                return address
            return ", ".join(sorted(who_answers(self.clients[client], address, 80, timeout=0.3)))

        expected = ", ".join(sorted(self.servers[name].name for name in nodes)) or "refused"
        self._show(f"{client:9}  40 requests to {service}", observe, expected)

    def resolve(self, client: str, service: str, *nodes: str) -> None:
        expected = " ".join(sorted(self.servers[name].ip4 for name in nodes))
        self._show(
            f"{client:9}  look up {service} (headless)",
            lambda: lookup(self.clients[client], service),
            expected,
        )

    def cut_power(self, site: str) -> None:
        """Each node comes back with only a standby, and its web pod at another address."""
        nodes = [node for node in self.nodes.values() if node.site is self.sites[site]]
        wait_for(lambda: all(map(self._has_cached_every_pod, nodes)), "the caches to be written")
        self.sites[site].cut_uplink()
        for node in nodes:
            node.processes[-1].kill()
            node.reboot()
        for node in nodes:
            old = self.servers[node.name]
            if node.name in self.clients:  # It gets the address at which the caches have the web pod.
                self.clients[node.name] = cni.start_pod(node, f"client@{node.name}", 2)
            new = self.servers[node.name] = cni.start_pod(node, old.name, 7)
            click.echo(f"  {new.name} was at {old.ip4}, and is now at {new.ip4}.")
        self._wait_until_ready([node.start_agent("--standby") for node in nodes])

    def _has_cached_every_pod(self, node: Node) -> bool:
        _, records = CacheFile(node.state_dir / CACHE_FILE).read(Header(node.name, frozenset(), 0)) or (0, [])
        sizes = [len(each.endpoints) for each in records if isinstance(each, EndpointSlice)]
        return sizes == [len(self.servers)] * len(_SERVICES)

    def cross_nat(self) -> None:
        with Lab() as lab:
            if lacking := demo_nat.what_is_lacking(lab):
                click.echo(f"  This part is left out, as it needs {lacking}.")
                return
            kiosks = demo_nat.Kiosks(lab, self._show)
            self._wait_until_ready(kiosks.start())
            kiosks.request("kiosk-1", "cloud", "direct")
            kiosks.request("cloud", "kiosk-1", "direct")
            kiosks.request("kiosk-1", "kiosk-2", "relayed")

    def _wait_until_ready(self, agents: list[Process]) -> None:
        with suppress(TimeoutError):
            wait_for(
                lambda: all("ready:" in each.output() or not each.running for each in agents), "agents", 30
            )
        for agent in agents:
            if "ready:" not in agent.output():
                raise FatalError(f"an agent did not start: {agent.output()}")

    def _show(self, question: str, observe: Callable[[], str], expected: str) -> None:
        seen: list[str] = []

        def remember() -> str:
            seen.append(observe())
            return seen[-1]

        with suppress(TimeoutError):
            wait_equal(remember, expected, _PATIENCE_SECONDS)
        right = seen[-1] == expected
        self.wrong += not right
        verdict = (
            click.style("ok", fg="green") if right else click.style(f"WRONG: expected {expected}", fg="red")
        )
        click.echo(f"  {question:38} -> {seen[-1]:26} {verdict}")


def _say(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def play(shell: bool) -> None:
    began = time.monotonic()
    click.echo("Building two sites: shop (shop-1, shop-2) and factory (factory-1). Each node has a web pod.")
    with Lab() as lab:
        demo = _Demo(lab)
        _say("Traffic and DNS stay inside the group.")
        demo.request("shop-1", "web", "shop-1", "shop-2")
        demo.request("factory-1", "web", "factory-1")
        demo.resolve("shop-1", "peers", "shop-1", "shop-2")

        _say("The Service till has the annotation edgeproxy.io/scope: node.")
        demo.request("shop-1", "till", "shop-1")

        _say("The shop's pods go. web falls back to the cluster, and till refuses at once.")
        demo.publish("factory-1")
        demo.request("shop-1", "web", "factory-1")
        demo.resolve("shop-1", "peers", "factory-1")
        demo.request("shop-1", "till")

        _say("They come back, and so does their traffic.")
        demo.publish(*demo.nodes)
        demo.request("shop-1", "web", "shop-1", "shop-2")

        _say("The shop loses its uplink, and then its power. Standbys start from the caches.")
        demo.cut_power("shop")
        demo.request("shop-1", "web", "shop-1", "shop-2")
        demo.resolve("shop-1", "peers", "shop-1", "shop-2")

        _say("Still offline, shop-2 dies. No cloud can say so, but shop-1 sees it.")
        demo.nodes["shop-2"].unplug()
        demo.request("shop-1", "web", "shop-1")
        demo.resolve("shop-1", "peers", "shop-1")

        if not demo.wrong:
            _say("Two kiosks with the same addresses are behind NAT. WireGuard joins them to a cloud.")
            demo.cross_nat()

        if demo.wrong:
            raise FatalError(f"{demo.wrong} answers were wrong")
        click.echo(f"\nEvery answer was right. It took {time.monotonic() - began:.0f} s.")
        if shell:
            demo.nodes["shop-2"].replug()
            _open_shell(demo.clients["shop-1"])


def _open_shell(pod: Pod) -> None:
    resolv_conf = pod.lab.folder / "pod-resolv.conf"
    search = "default.svc.cluster.local svc.cluster.local cluster.local"
    resolv_conf.write_text(f"nameserver {DNS_ADDRESS}\nsearch {search}\noptions ndots:5\n")
    click.echo(
        "\nThis is a pod on shop-1. Try `curl web`, `curl till` and `dig +search peers`, and then `exit`."
    )
    # The mount is private to this shell, so the machine's own file is untouched.
    script = 'mount --bind "$0" /etc/resolv.conf && exec bash --norc'
    no_proxy = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with pod.entered():
        subprocess.run(
            ["unshare", "--mount", "sh", "-c", script, resolv_conf], env=no_proxy | {"PS1": "pod$ "}
        )
