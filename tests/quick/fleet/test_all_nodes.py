"""`--all-nodes` against a stand-in API server, for fleets and faults that three real nodes cannot give.

tests/lab/admin has the real API server's refusals, and tests/cluster has real kubelets and agents.
"""

import asyncio
import json
import sys
from contextlib import suppress

import pytest
from aiohttp import web

from edgeproxy.cluster import names
from edgeproxy.fleet.asking import AT_ONCE, MAX_ANSWER_BYTES
from edgeproxy.fleet.summary import shape

SUCCESS = {"status": "Success"}
EXIT_1 = {"status": "Failure", "reason": "NonZeroExitCode", "message": "command terminated with exit code 1"}


def status(**fields):
    source = {"connected": True, "age_seconds": 0}
    well = {"version": "0.1.0", "ready": True, "source": source, "services": {}, "site": None, "problems": []}
    return well | fields


def finding(check, result, message="", remedy=""):
    return {"check": check, "result": result, "message": message, "remedy": remedy}


def pod(name, node, arguments=("run",), state=None, ready=True, **metadata):
    container = {"name": "edgeproxy", "ready": ready, "state": state or {"running": {}}}
    return {
        "metadata": {
            "name": name,
            "namespace": "edge",
            "creationTimestamp": "2026-01-01T00:00:00Z",
            **metadata,
        },
        "spec": {
            "nodeName": node,
            "containers": [{"name": "other"}, {"name": "edgeproxy", "args": arguments}],
        },
        "status": {"phase": "Running", "containerStatuses": [container]},
    }


class Fleet:
    def __init__(self, kubeconfig):
        self.kubeconfig, self.nodes, self.pods, self.replies = kubeconfig, [], [], {}
        self.asking = self.most_at_once = 0

    def add(self, node, group, reply, label=names.KUBEEDGE_GROUP, **pod_settings):
        """`reply` is a report, or a function that takes the socket. With None, the node has no pod."""
        self.nodes.append({"metadata": {"name": node, "labels": {label: group}}})
        if reply is not None:
            self.pods.append(pod(f"agent-{node}", node, **pod_settings))
            self.replies[f"agent-{node}"] = reply if callable(reply) else prints(json.dumps(reply).encode())

    async def list(self, request):
        items, start = getattr(self, request.match_info["plural"]), int(request.query.get("continue", 0))
        more = {"continue": str(start + 100)} if start + 100 < len(items) else {}
        return web.json_response({"metadata": more, "items": items[start : start + 100]})

    async def exec(self, request):
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])  # As before Kubernetes 1.30.
        await socket.prepare(request)
        self.asking += 1
        self.most_at_once = max(self.most_at_once, self.asking)
        with suppress(ConnectionError):
            await self.replies[request.match_info["pod"]](socket)
        self.asking -= 1
        return socket

    async def command(self, *arguments, program=("-m", "edgeproxy")):
        """(exit status, stdout, stderr)"""
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        line = (sys.executable, *program, *arguments, f"--kubeconfig={self.kubeconfig}")
        process = await asyncio.create_subprocess_exec(*line, **pipes)
        stdout, stderr = await process.communicate()
        return process.returncode, stdout.decode(), stderr.decode()


def prints(stdout=b"", stderr=b"", outcome=SUCCESS):
    async def reply(socket):
        for channel, data in ((b"\1", stdout), (b"\2", stderr)):
            for start in range(0, len(data) + 1, 100_000):
                await socket.send_bytes(channel + data[start : start + 100_000])
        if outcome:
            await socket.send_bytes(b"\3" + json.dumps(outcome).encode())

    return reply


@pytest.fixture
async def fleet(tmp_path):
    made, application = Fleet(tmp_path / "kubeconfig"), web.Application()
    application.router.add_get("/api/v1/{plural}", made.list)
    application.router.add_get("/api/v1/namespaces/edge/pods/{pod}/exec", made.exec)
    runner = web.AppRunner(application, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    config = {
        "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{runner.addresses[0][1]}"}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    made.kubeconfig.write_text(json.dumps(config))
    yield made
    await runner.cleanup()


async def test_a_large_fleet_is_asked_so_many_at_a_time_and_one_fault_is_told_once(fleet):
    crowd = asyncio.Event()

    def once_crowded(report):
        async def reply(socket):
            if fleet.asking == AT_ONCE:
                asyncio.get_running_loop().call_later(0.2, crowd.set)  # Time for one too many to arrive.
            await crowd.wait()
            await prints(json.dumps(report).encode(), outcome=EXIT_1)(socket)

        return reply

    for number in range(1, 301):
        node = f"till-{number}"
        found = [
            finding("conntrack", "warning", f"{node} holds {number} of 400 flows.", f"Mend {node}."),
            finding("forwarding", "error", "It is off.\x1b[2J", "Run `x`.")
            if number == 7
            else finding("x", "ok"),
        ]
        fleet.add(node, f"shop-{(number + 1) // 2}", once_crowded({"findings": found}))
    code, printed, progress = await fleet.command("doctor", "--all-nodes")
    assert (code, fleet.most_at_once) == (1, AT_ONCE) and "0 of 300" in progress
    table, error, warning = printed.split("\n\n")
    rows = [line.split() for line in table.splitlines()]
    assert [row[0] for row in rows] == ["GROUP", *(f"shop-{number}" for number in range(1, 151))]
    assert rows[3:5] == [["shop-3", "2/2", "-", "conntrack"], ["shop-4", "2/2", "forwarding", "conntrack"]]
    assert list(map(str.strip, error.splitlines())) == [
        "error    forwarding on till-7",
        r"It is off.\x1b[2J",
        "Remedy: Run `x`.",
    ]
    assert "conntrack on 300 nodes: till-1, till-2," in warning and "and 290 more" in warning
    assert "As on till-1: till-1 holds 1 of 400 flows." in warning and len(warning.splitlines()) == 3


async def test_a_site_is_one_line_whatever_release_its_agents_are(fleet):
    def site(health, state):
        return {
            "peers": [{"name": "c", "health": health}],
            "gateways": [{"address": "192.0.2.1", "state": state}],
        }

    problem = {"reason": "ApiUnreachable", "subject": "the API server", "message": "no route"}
    offline = {"source": {"connected": False, "age_seconds": 11520}, "problems": [problem]}
    later = status(
        version="9", novelty=1, services={"fallback": 2, "novel": 1}, site=site("ailing", "new"), **offline
    )
    fleet.add(
        "a",
        "shop",
        status(services={"fallback": 1, "out-of-scope": 3}, site=site("dead", "holding"), **offline),
    )
    fleet.add("b", "shop", later)
    fleet.add("c", "shop", None)
    fleet.add("d", "mill", status(), label="site", arguments=["run", "--group-label=site"])
    fleet.add("e", "mill", None, label="site")
    fleet.add("f", "", status())
    # In an upgrade, neither the pod that is leaving nor one that has yet to start is asked.
    fleet.pods += (
        pod("old", "f", deletionTimestamp="now"),
        pod("new", "f", state={"waiting": {}}, ready=False),
    )
    code, printed, _ = await fleet.command("status", "-A")
    assert code == 0 and [line.split() for line in printed.splitlines()[1:4]] == [
        ["mill", "1/2", "1", "current", "-", "-", "0", "0", "0", "0.1.0"],
        ["shop", "2/3", "2", "3h12m-old", "c", "1/1", "3", "2", "1", "0.1.0,9"],
        ["(none)", "1/1", "1", "current", "-", "-", "0", "0", "0", "0.1.0"],
    ]
    assert "ApiUnreachable on 2 nodes: a, b" in printed and "no-agent-pod on 2 nodes: c, e" in printed

    fleet.add("g", "mill", status(ready=False))
    code, printed, _ = await fleet.command("status", "-A", "-ojson")
    found = json.loads(printed)
    assert (code, found["findings"][0]["check"], found["findings"][0]["nodes"]) == (1, "NotReady", ["g"])
    assert found["nodes"][1] == {"node": "b", "group": "shop", "report": later}


async def test_a_node_that_gives_no_report_spoils_only_itself(fleet):
    def refusal(message):
        return prints(
            outcome={"status": "Failure", "reason": "InternalError", "code": 500, "message": message}
        )

    replies = {
        "well": ({"findings": [finding("agent", "ok")]}, None),
        "between-agents": ({"findings": [finding("agent", "skipped")]}, "agent-not-running"),
        "container-gone": (refusal('container not found ("edgeproxy")'), "agent-not-running"),
        "crashed": (prints(stderr=b"Traceback\nMemoryError\n", outcome=EXIT_1), "failed"),
        "cut-short": (prints(b'{"findings": [', outcome=None), "unreachable"),
        "endless": (prints(b" " * MAX_ANSWER_BYTES + b'{"findings": []}'), "failed"),
        "not-text": (prints(b'{"findings": [{"check": "\xff", "result": "ok"}]}'), "failed"),
        "other-shape": ({"findings": 1}, "failed"),
    }
    for node, (reply, _) in replies.items():
        fleet.add(node, "shop", reply)
    fleet.add("looping", "shop", {}, state={"waiting": {"reason": "CrashLoopBackOff"}})
    code, printed, _ = await fleet.command("doctor", "-A", "-ojson")
    found = json.loads(printed)
    reasons = {node: reason for node, (_, reason) in replies.items() if reason} | {
        "looping": "agent-not-running"
    }
    assert (code, {each["node"]: each["reason"] for each in found["unasked"]}) == (3, reasons)
    assert {"MemoryError", "CrashLoopBackOff"} <= {each["detail"] for each in found["unasked"]}
    assert [each["node"] for each in found["nodes"]] == ["well"]


async def test_a_command_that_hangs_is_given_up(fleet):
    fleet.add("a", "shop", lambda socket: asyncio.Event().wait())  # Nor does it answer our goodbye.
    code, printed, _ = await fleet.command("status", "-A", "--timeout=1")
    assert code == 3 and "timed-out on a" in printed


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        (("status", "-A"), 1, "is edgeproxy installed"),
        (("status",), 2, "--kubeconfig needs --all-nodes"),
        (("doctor", "-l", "a=b"), 2, "--selector needs --all-nodes"),
        (("doctor", "-A", "--node-name=a"), 2, "cannot go with --node-name"),
    ],
)
async def test_a_question_that_cannot_be_answered_is_refused(fleet, arguments, code, complaint):
    fleet.add("a", "shop", None)
    returned, printed, error = await fleet.command(*arguments)
    assert (returned, printed) == (code, "") and complaint in error


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("Node a.example is in no group.", "Node till is in no group.", True),
        ("10.0.0.1 on veth12ab is silent for 3 s", "fd00::1:a on veth9f is silent for 12.5 s", True),
        ("net.ipv4.ip_forward is off", "net.ipv6.ip_forward is off", False),
        ("port 53 of 10.0.0.1", "port 10256 of 10.0.0.1", False),
        ("Service default/web-1: bad", "Service default/web-2: bad", False),
    ],
)
def test_which_messages_tell_of_one_fault(one, other, alike):
    assert (shape(one, {"a.example", "till"}) == shape(other, {"a.example", "till"})) == alike


@pytest.mark.parametrize("command", ["status", "doctor"])
async def test_a_laptop_need_not_run_linux(fleet, command):
    """What only Linux has is taken from Python's modules, as on macOS."""
    prelude = """if True:
        import os, socket
        for name in [each for each in dir(socket) if "NETLINK" in each]:
            delattr(socket, name)
        del socket.AF_PACKET, socket.SOCK_NONBLOCK, socket.SO_MARK, os.O_PATH, os.memfd_create
        import edgeproxy.__main__"""
    fleet.add("a", "shop", status(findings=[]))
    code, printed, error = await fleet.command(command, "-A", program=("-c", prelude))
    assert code == 0 and "1/1" in printed, error
