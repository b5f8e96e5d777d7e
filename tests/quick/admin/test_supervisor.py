"""daemonset/supervise.sh, with a script in the agent's place."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from edgeproxy.lab.waiting import wait_for
from tests.lab.restarts.supervised import SCRIPT


@pytest.fixture
def supervise(tmp_path):
    started = []

    def start(body, command="run"):
        (tmp_path / "edgeproxy").write_text(f"#!/bin/sh\nulimit -c 0\n{body}\n")
        (tmp_path / "edgeproxy").chmod(0o755)
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        # A test run in a shell's background ignores SIGINT, and a script cannot trap what it finds ignored.
        arguments = ["env", "--default-signal=INT", "sh", SCRIPT, command, "two words"]
        started.append(subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def has_ended(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize(
    ("command", "end", "starts", "status"),
    [
        ("run", "exit 0", 1, 0),
        ("run", "exit 1", 1, 1),
        ("run", "exit 2", 1, 2),
        ("run", "kill -KILL $$", 30, 137),
        ("run", "kill -SEGV $$", 3, 139),
        ("cleanup", "kill -KILL $$", 1, -9),
    ],
)
def test_the_kubelet_sees_fatal_errors_and_crash_loops(supervise, command, end, starts, status):
    process = supervise(f'echo "$2"; {end}', command)
    assert (process.stdout.read(), process.wait()) == ("two words\n" * starts, status)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_is_passed_on_and_waited_for(supervise, number):
    process = supervise("trap 'sleep 0.1; exit 7' TERM; sleep 100 & echo $!; wait")
    child = process.stdout.readline()
    process.send_signal(number)
    assert process.wait() == 7
    wait_for(lambda: has_ended(child), "the child's end")


def test_no_child_outlives_its_agent_and_no_agent_its_supervisor(supervise):
    process = supervise("sleep 100 & echo $$ $!; wait")
    agent, child = process.stdout.readline().split()
    os.kill(int(agent), signal.SIGKILL)
    agent, second_child = process.stdout.readline().split()
    wait_for(lambda: has_ended(child), "the child's end")
    process.kill()
    wait_for(lambda: has_ended(agent), "the agent's end")
    os.kill(int(second_child), signal.SIGKILL)  # In a container, the end of process 1 does this.
