"""A first start over thin uplinks, beside kube-proxy. The link is the limit, so all cases run at once."""

import random
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from edgeproxy.lab import objects
from edgeproxy.lab.network import Lab
from perf import workload
from perf.bench import OURS, PEER, SIDES, Results
from tests.lab.control_plane import ControlPlane
from tests.lab.uplink import SlowUplink

# By name: kbit/s, the seconds added to a round trip, and the bytes of the modem's buffer.
LINKS = {
    "64 kbit/s": (64, 0, 32_000),
    "64 kbit/s with 1 s of delay": (64, 1, 32_000),
    "16 kbit/s": (16, 0, 16_000),
    "16 kbit/s with 1 s of delay and a 1 MB buffer": (16, 1, 1_000_000),
}
_FAST = (10**6, 0, 10**7)
# In the log. kube-proxy need only have its lists, and is spared the time that its rules would take.
_READY = {
    OURS: ["ready: "],
    PEER: [f'"Caches are synced" controller="{kind} config"' for kind in ("service", "endpoint slice")],
}
_GIVE_UP = 1.6  # Times the slowest transfer.


def _slice(number):
    """A hundred pods, whose UIDs do not compress."""
    draw, manifest = random.Random(number), workload.endpoint_slice(number, count=1)
    (first,) = manifest["endpoints"]
    manifest["endpoints"] = [
        first
        | {"addresses": [f"10.{128 + number // 250}.{number % 250}.{index + 1}"]}
        | {
            "targetRef": first["targetRef"]
            | {"name": f"svc-{number}-{index}", "uid": draw.randbytes(16).hex()}
        }
        for index in range(100)
    ]
    return manifest


class _Start:
    def __init__(self, api, site, side, link):
        self.side, self.link, self.seconds = side, link, None
        node = site.node(f"node-{site.name}")
        api.apply(objects.node(node, site.name))
        self._began = time.monotonic()
        self._process = node.start_agent(*api.agent_flags) if side == OURS else api.start_kube_proxy(node)

    def is_over(self):
        if self.seconds is None and all(line in self._process.output() for line in _READY[self.side]):
            self.seconds = time.monotonic() - self._began
            self._process.kill()
        return self.seconds is not None


def _run(api, cases, patience, stack, lab):
    starts = []
    for side, figures in cases:
        site = lab.site(f"site{len(lab.sites)}")
        starts.append(_Start(api, site, side, stack.enter_context(SlowUplink(site, *figures))))
    deadline = time.monotonic() + patience
    while sum(each.is_over() for each in starts) < len(starts) and time.monotonic() < deadline:
        time.sleep(0.5)
    return starts


def measure(results, quick, services=None):
    """The transfer is the time that the link needs for the bytes of the agent's start over a fast one."""
    services = services or (25 if quick else 275)
    with closing(ControlPlane()) as api, Lab(api.netns) as lab, ExitStack() as stack:
        workload.create(api, [make(each) for each in range(services) for make in (workload.service, _slice)])
        (fast,) = _run(api, [(OURS, _FAST)], 120, stack, lab)
        size = fast.link.received
        results.add(size / 1024, "thin-size")
        transfers = {name: size / (figures[0] * 125) for name, figures in LINKS.items()}
        patience = _GIVE_UP * max(transfers.values())
        cases = [(name, side) for name in LINKS for side in SIDES]
        starts = _run(api, [(side, LINKS[name]) for name, side in cases], patience, stack, lab)
        for (name, side), start in zip(cases, starts, strict=True):
            results.add(start.seconds or float("inf"), "thin", name, side)
        for name, seconds in transfers.items():
            results.add(seconds, "thin", name, "transfer")


def _samples(quick):
    results = Results()
    measure(results, quick)
    return dict(results)


@contextmanager
def meanwhile(results, quick):
    """Measure in another process. It is nearly idle for the twelve minutes that the slowest link needs."""
    with ProcessPoolExecutor(1) as pool:
        samples = pool.submit(_samples, quick)
        try:
            yield
        finally:
            results.update(samples.result())
