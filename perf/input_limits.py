"""The peak memory of the agent and of the hub, on input that is just within a limit or far past it."""

import json
import re
import sys
import threading
import time
import zlib
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import yaml

from edgeproxy.lab.network import CLOUD_ADDRESS, Lab
from edgeproxy.lab.waiting import wait_for
from edgeproxy.sources.limits import MANIFEST_BYTES, MIB, OBJECT_BYTES, YAML_BYTES
from perf import hub, usage, workload
from tests.lab.control_plane import ControlPlane, path_of
from tests.quick.hub import oversized, samples

_NAMED = b'"metadata":{"name":"n%d"}'
_SERVICE = b'{"kind":"Service",' + _NAMED + b',"spec":{"ports":[{"port":80}]}}'


def _filled(head, unit, tail, size):
    return head + unit * ((size - len(head) - len(tail)) // len(unit)) + tail


def _dump(size, dumps, glue, note=""):
    """Services with their slices, as many as fit. One pair is rendered, and the others are copies of it."""
    pair = [workload.service(7777), workload.endpoint_slice(7777)]
    pair[0]["metadata"]["annotations"] = {"note": note}
    text = dumps(pair)
    copies = (
        text.replace("svc-7777", f"svc-{number}").replace(
            workload.cluster_ip(7777), workload.cluster_ip(number)
        )
        for number in range(size // (len(text) + 2) - 1)
    )
    return glue.join(copies).encode()


def _yaml_list(size):
    def dumps(pair):
        return yaml.safe_dump(json.loads(json.dumps(pair)))

    return b"apiVersion: v1\nitems:\n" + _dump(size, dumps, "") + b"kind: List\n"


def _json_list():
    """With about the most Services that manifests may have."""
    items = _dump(MANIFEST_BYTES, lambda pair: json.dumps(pair, indent=4)[1:-1], ",", "x" * 900)
    return b'{"items":[' + items + b'],"kind":"List"}'


def _services(numbers):
    return b"[" + b",".join(_SERVICE % number for number in numbers) + b"]"


_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
_SLICE = b'{"kind":"EndpointSlice","metadata":{"name":"a"},"endpoints":['

# By name: the files, and what the log says when the agent is done with them.
FILES = {
    "yaml-list": (lambda: {"a.yaml": _yaml_list(6 * MIB)}, r"ready: [1-9]"),
    "largest-yaml": (lambda: {"a.yaml": _yaml_list(YAML_BYTES)}, r"ready: [1-9]"),
    "largest-json": (lambda: {"a.json": _json_list()}, r"ready: [1-9]"),
    "many-files": (
        lambda: {f"{n}.json": _services(range(4 * n, 4 * n + 4)) for n in range(9999)},
        r"ready: 39996",
    ),
    "one-string": (
        lambda: {"a.yaml": _filled('a: "😀'.encode(), b"\\0", b'"', YAML_BYTES)},
        r"ready: 0",
    ),
}
REFUSED_FILES = {
    "too-much-yaml": (lambda: {"a.yaml": _yaml_list(40 * MIB)}, "larger than 16 MiB"),
    "aliases": (lambda: {"a.yaml": _BOMB.encode()}, "aliases expand"),
    "deep-yaml": (lambda: {"a.yaml": _filled(b"a: ", b"[", b"", YAML_BYTES)}, "nest"),
    "deep-json": (lambda: {"a.json": b"[" * MANIFEST_BYTES}, "nest"),
    "yaml-values": (lambda: {"a.yaml": _filled(b"a: [", b"{},", b"]", YAML_BYTES)}, "400,000 values"),
    "json-values": (lambda: {"a.json": _filled(_SLICE, b"{},", b"{}]}", OBJECT_BYTES)}, "400,000 values"),
    "json-items": (lambda: {"a.json": _filled(b"[", b"{},", b"{}]", MANIFEST_BYTES)}, "100,000 objects"),
    "json-documents": (lambda: {"a.json": _filled(b"", b"{}\n", b"", MANIFEST_BYTES)}, "100,000 objects"),
    "broken-json": (lambda: {"a.json": _json_list()[:-9]}, "not JSON"),
    "too-many-services": (lambda: {"a.json": _services(range(99_000))}, "would take more"),
}


def _endless_list():
    yield b'{"metadata":{"resourceVersion":"1"},"items":['
    for start in range(0, 10**9, 1000):
        yield b"".join(_SERVICE % number + b"," for number in range(start, start + 1000))


def _endless(start, unit):
    yield start
    while True:
        yield unit * (MIB // len(unit))


# By name: whether it is a watch, and the reply for Services, which is zipped.
REFUSED_REPLIES = {
    "endless-list": (False, _endless_list, "would take more"),
    "endless-items": (False, lambda: _endless(b'{"items":[{"a":0},', b'{"a":0},'), "would take more"),
    "zip-bomb": (False, lambda: _endless(b'{"items":[', b" "), "larger than 8 MiB"),
    "list-values": (False, lambda: _endless(b'{"items":[', b"0,"), "400,000 values"),
    "event-values": (
        True,
        lambda: [_filled(b'{"type":"ADDED","object":{"spec":{"ports":[', b"{},", b"{}]}}}\n", OBJECT_BYTES)],
        "400,000 values",
    ),
}


class _BadServer(BaseHTTPRequestHandler):
    def do_GET(self):
        is_watch, pieces = self.server.case
        self.send_response(200)
        self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        if "/services" not in self.path or ("watch=" in self.path) != is_watch:
            listed = b'{"metadata":{"resourceVersion":"1"},"items":[{' + _NAMED % 0 + b"}]}"
            pieces = tuple if "watch=" in self.path else lambda: [listed]
        deflater = zlib.compressobj(1, wbits=31)
        for piece in pieces():
            self.wfile.write(deflater.compress(piece) + deflater.flush(zlib.Z_SYNC_FLUSH))
        if "watch=" in self.path:
            self.rfile.read()

    def log_message(self, *_):
        pass


def _run_agent(results, node, kind, name, outcome, *flags):
    node.reboot()
    (node.state_dir / "cache.db").unlink(missing_ok=True)
    agent = node.start_agent(*flags)
    peak = usage.PeakMemory(agent)
    wait_for(lambda: re.search(outcome, agent.output()) or not agent.running, name, 300, every=0.1)
    peak.stop()
    if not agent.running:
        raise RuntimeError(f"{name}: the agent ended:\n{agent.output()[-2000:]}")
    results.say(name)
    results.add(peak.mib, "limits", kind, "memory")
    if kind == "refused":
        results.add(usage.cpu_seconds(agent), "limits", kind, "cpu")
    agent.kill()


def _agent(results, quick):
    with Lab() as lab:
        node = lab.site("shop").node("here")
        for kind, cases in (("within", FILES), ("refused", REFUSED_FILES)):
            for name, (files, outcome) in list(cases.items())[: 1 if quick else None]:
                (folder := lab.folder / name).mkdir()
                for file_name, content in files().items():
                    (folder / file_name).write_bytes(content)
                _run_agent(
                    results, node, name if name == "yaml-list" else kind, name, outcome, "--manifests", folder
                )
                for path in folder.iterdir():
                    path.unlink()
        with lab.cloud.entered():
            server = ThreadingTCPServer((CLOUD_ADDRESS, 8080), _BadServer)
        server.daemon_threads = True
        server.handle_error = lambda *_: None  # The agent hangs up on what it refuses.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, (*server.case, outcome) in list(REFUSED_REPLIES.items())[: 1 if quick else None]:
            flags = ("--api-server", f"http://{CLOUD_ADDRESS}:8080", "--platform", "kubernetes")
            _run_agent(results, node, "refused", name, outcome, *flags)
        server.shutdown()


def _hub(results):
    """Every kind of oversized application at once, and then an ordinary one."""
    with closing(ControlPlane()) as api:
        api.kubectl("apply", "-f", hub.CRDS)
        api.kubectl("wait", "--for=condition=Established", "--timeout=60s", "-f", hub.CRDS)
        process = api.netns.start(
            "hub", sys.executable, "-m", "edgeproxy", "hub", f"--kubeconfig={api.kubeconfig}"
        )
        wait_for(lambda: "EdgeApplication controller has started" in process.output(), "the hub")
        peak = usage.PeakMemory(process)
        huge = [
            make() | {"metadata": {"name": f"huge-{n}"}} for n, make in enumerate(oversized.CASES.values())
        ]
        workload.create(api, huge)
        began = time.monotonic()
        api.apply(samples.application(samples.workload()))
        wait_for(
            lambda: api.find("/apis/apps/v1/namespaces/default/deployments/web-b"), "the ordinary one", 120
        )
        results.add(time.monotonic() - began, "limits", "hub", "wait")
        for each in huge:
            wait_for(
                lambda each=each: "split the" in str(api.find(path_of(each)).get("status")), "a refusal", 120
            )
        peak.stop()
        results.add(peak.mib, "limits", "hub", "memory")


def measure(results, quick):
    _agent(results, quick)
    _hub(results)
