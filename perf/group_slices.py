"""What a fleet costs one node and the hub, with a Service that has two pods at every site."""

import random
import re
import shutil
import sys
import threading
import time
import uuid
from contextlib import closing, contextmanager
from ipaddress import IPv4Address
from statistics import median

from edgeproxy.lab import objects
from edgeproxy.lab.network import POD_PORT, Lab
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_for
from perf import usage, workload
from tests.lab.admin.operating import metric
from tests.lab.control_plane import API_PORT, ControlPlane
from tests.lab.hub.sliced import LABEL

SIDES = {"labelled": "With the label", "plain": "Without it"}
SITES_PER_SLICE = 48  # The controller fills a slice to 100 endpoints, and a rollout needs room for more.
CHURN = 20  # Pods replaced in a second, across the fleet.

_PORTS = [{"name": "http", "protocol": "TCP", "port": POD_PORT}]
_METRICS = 8080


def sizes(quick):
    """The fleets that a node is measured in, and the hub's groups and Services."""
    return ((10, 30), 100, 3) if quick else ((30, 100, 300), 1000, 20)


class App:
    """One Service, as the slice controller would keep it. Site 0 is that of the node under test."""

    def __init__(self, number, sites, own_pod, labels):
        self.name, self.address, self.labels = f"app-{number}", workload.cluster_ip(number), labels
        self._pods = IPv4Address("10.128.0.0") + (number << 16)
        self.endpoints = [[objects.endpoint(own_pod)]]
        self.endpoints += [[self._new_pod(site), self._new_pod(site)] for site in range(1, sites)]

    def service(self):
        ports = [{"name": "http", "port": 80, "targetPort": POD_PORT}]
        return objects.service(self.name, self.address, ports=ports, labels=self.labels)

    def slices(self):
        return [self.slice_of(site) for site in range(0, len(self.endpoints), SITES_PER_SLICE)]

    def slice_of(self, site):
        index = site // SITES_PER_SLICE
        sites = self.endpoints[index * SITES_PER_SLICE :][:SITES_PER_SLICE]
        endpoints, name = [each for of_site in sites for each in of_site], f"{self.name}-{index}"
        return objects.endpoint_slice(self.name, endpoints, name=name, slice_ports=_PORTS, labels=self.labels)

    def replace_pod(self, api, site, over=None):
        """A new pod is ready and the oldest terminates; then that one is gone."""
        pods = self.endpoints[site]
        pods.append(self._new_pod(site))
        pods[0] = pods[0] | {"conditions": {"ready": False, "serving": True, "terminating": True}}
        workload.replace(api, self.slice_of(site), over)
        del pods[0]
        workload.replace(api, self.slice_of(site), over)

    def roll_out(self, api):
        """Replaces every pod of the other sites, in a random order."""
        sites = list(range(1, len(self.endpoints))) * 2
        random.Random(len(sites)).shuffle(sites)
        for site in sites:
            self.replace_pod(api, site)

    def _new_pod(self, site):
        self._pods += 1
        name = f"{self.name}-6d4b75cb6d-{int(self._pods) & 0xFFFFF:05x}"
        return {
            "addresses": [str(self._pods)],
            "conditions": {"ready": True, "serving": True, "terminating": False},
            "nodeName": f"node-{site}",
            "targetRef": {"kind": "Pod", "namespace": "default", "name": name, "uid": str(uuid.uuid4())},
        }


class Fleet:
    def __init__(self, api, lab):
        self.api, self.sites, self.agent = api, 1, None
        self.node = lab.site("shop").node("node-0")
        self.client, *self.pods = (self.node.pod(name) for name in ("client", "blue", "green"))
        api.apply(objects.node(self.node, "site-0"))
        lab.router.nft(
            "table ip uplink { chain forward { type filter hook forward priority 0;"
            f" ip daddr {self.node.ip4} tcp sport {API_PORT} counter; }}; }}"
        )
        self.hub = api.netns.start(
            *("hub", sys.executable, "-m", "edgeproxy", "hub", f"--kubeconfig={api.kubeconfig}"),
            *("--no-node-groups", "--no-edge-applications", f"--metrics-address=127.0.0.1:{_METRICS}"),
        )

    def grow(self, sites):
        workload.create(self.api, [objects.node(f"node-{n}", f"site-{n}") for n in range(self.sites, sites)])
        self.sites = sites

    def deploy(self, numbers, labels):
        apps = [App(number, self.sites, self.pods[0], labels) for number in numbers]
        workload.create(self.api, [each for app in apps for each in app.slices()])
        self.api.apply(*(app.service() for app in apps))
        return apps

    def remove(self, app):
        self.api.delete(app.service(), *app.slices())

    def wait_for_hub(self, services):
        def figures():
            pending = metric(self.api.netns, "hub_pending", _METRICS, controller="group slice")
            return metric(self.api.netns, "hub_group_slices", _METRICS), pending

        wait_for(lambda: "controller has started" in self.hub.output(), "the hub", 60)
        wait_for(lambda: figures() == (services * (self.sites + 1), 0), "the group slices", 900, every=0.2)

    def start_agent(self, app):
        """Without a cache. Returns the KiB that it pulls."""
        if self.agent:
            self.agent.kill()
        shutil.rmtree(self.node.state_dir, ignore_errors=True)
        before = self.kib()
        self.agent = self.node.start_agent(*self.api.agent_flags)
        wait_for(lambda: "ready: " in self.agent.output(), "the agent", 120)
        wait_for(lambda: ask(self.client, app.address, 80, timeout=0.1).server == "blue", app.name, 60)
        return self.kib() - before

    def kib(self):
        """Once the node has pulled nothing for a moment."""

        def counted():
            time.sleep(0.3)
            listing = self.node.lab.router.run("nft", "list", "table", "ip", "uplink")
            return int(re.search(r"bytes (\d+)", listing)[1]) / 1024

        last = counted()
        while (latest := counted()) != last:
            last = latest
        return last

    def time_a_change(self, app, turn):
        """Of this site's pod, from the write of the original to the first packet."""
        pod = self.pods[(turn + 1) % 2]
        app.endpoints[0] = [objects.endpoint(pod)]
        manifest, began = app.slice_of(0), time.monotonic()
        workload.replace(self.api, manifest)
        while ask(self.client, app.address, 80, timeout=0.005).server != pod.name:
            if time.monotonic() > began + 60:
                raise TimeoutError(f"{app.name} never led to {pod.name}")
            time.sleep(0.002)
        return time.monotonic() - began

    def added_delays(self, labelled, plain, turns):
        """What the label adds to each of so many changes."""
        for turn in range(turns):
            time.sleep(0.2)
            yield self.time_a_change(labelled, turn) - self.time_a_change(plain, turn)


@contextmanager
def _churning(api, apps, sites, results):
    stop, draw = threading.Event(), random.Random(1)

    def churn():
        began, done = time.monotonic(), 0
        with closing(api.connect()) as connection:
            while not stop.wait(max(0, began + done / CHURN - time.monotonic())):
                # Not in the first slice, which the timed changes write.
                draw.choice(apps).replace_pod(api, draw.randrange(SITES_PER_SLICE, sites), connection)
                done += 1
        results.add(done / (time.monotonic() - began), "fleet-churn")

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _one_node(results, fleet, sites):
    fleet.grow(sites)
    for side in SIDES:
        (app,) = fleet.deploy([0], LABEL if side == "labelled" else {})
        fleet.wait_for_hub(side == "labelled")
        results.add(fleet.start_agent(app), "fleet-start", sites, side)
        before = fleet.kib()
        app.roll_out(fleet.api)
        fleet.wait_for_hub(side == "labelled")
        results.add(fleet.kib() - before, "fleet-rollout", sites, side)
        fleet.remove(app)


def _the_hub(results, fleet, groups, services):
    fleet.agent.kill()
    fleet.grow(groups)
    peak, apps = usage.PeakMemory(fleet.hub), fleet.deploy(range(services), LABEL)
    began = time.monotonic()
    fleet.wait_for_hub(services)
    results.add(time.monotonic() - began, "fleet-converge")
    (plain,) = fleet.deploy([services], {})
    fleet.start_agent(plain)
    results.add(median(fleet.added_delays(apps[0], plain, 10)), "fleet-delay")
    with _churning(fleet.api, apps, groups, results):
        delays = list(fleet.added_delays(apps[0], plain, 20))
    results.add(median(delays), "fleet-busy-delay")
    results.add(max(delays), "fleet-worst-delay")
    peak.stop()
    results.add(peak.mib, "fleet-memory")


def measure(results, quick):
    fleets, groups, services = sizes(quick)
    api = ControlPlane()
    try:
        with Lab(api.netns) as lab:
            fleet = Fleet(api, lab)
            for sites in fleets:
                results.say(f"slices, at {sites} sites")
                _one_node(results, fleet, sites)
            results.say(f"slices, with {groups} groups and {services} Services")
            _the_hub(results, fleet, groups, services)
    finally:
        api.close()


def rows(table, quick):
    (least, *_, most), groups, services = sizes(quick)
    rollout, start = (f"fleet-{each}/{most}/" for each in ("rollout", "start"))
    table.alone(f"Uplink bytes when the other {most - 1} sites roll out", "KiB", rollout + "labelled", 20)
    table.compare("The same", "KiB", rollout + "labelled", rollout + "plain", "without the label")
    table.compare(
        f"Uplink bytes at start, {most} sites",
        "KiB",
        start + "labelled",
        f"fleet-start/{least}/labelled",
        f"itself at {least}",
        at_most=1.5,
    )
    table.compare("The same", "KiB", start + "labelled", start + "plain", "without the label")
    table.alone(
        f"The hub first writes {groups:,} groups' slices of {services} Services", "s", "fleet-converge", 300
    )
    table.alone("Then the label adds to the site's own change", "ms", "fleet-delay", 100)
    table.alone("Churn: pods replaced at other sites", "a second", "fleet-churn", over=CHURN * 0.9)
    table.alone("The label adds meanwhile", "ms", "fleet-busy-delay", 100)
    table.alone("The same, at worst", "ms", "fleet-worst-delay", 1000)
    table.alone("The hub's peak memory", "MiB", "fleet-memory", 512)


def plot(samples, quick, path):
    from matplotlib.figure import Figure

    fleets = sizes(quick)[0]
    if f"fleet-rollout/{fleets[-1]}/plain" not in samples:
        return
    panels = {"fleet-rollout": "The other sites roll out (KiB)", "fleet-start": "One node starts (KiB)"}
    figure = Figure(figsize=(7, 3), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for side, label in SIDES.items():
            axes.plot(
                fleets, [median(samples[f"{name}/{each}/{side}"]) for each in fleets], "o-", label=label
            )
        axes.set(
            title=title, xlabel="Sites", xscale="log", yscale="log" if name == "fleet-rollout" else "linear"
        )
        axes.set_xticks(fleets, list(map(str, fleets)))
        axes.set_xticks([], minor=True)
        axes.set_ylim(bottom=1 if name == "fleet-rollout" else 0)
        axes.legend()
    figure.savefig(path, dpi=90)
