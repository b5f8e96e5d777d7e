"""Runs the commands of the docs as they are written."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from edgeproxy.lab.control_plane import API_URL

ROOT = Path(__file__).parents[3]


def commands_under(page, heading):
    """The shell commands between a heading and the next."""
    text = (ROOT / "docs" / page).read_text()
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^##+ |\Z)", text, re.M | re.S)[1]
    commands, pending = [], ""
    for block in re.findall(r"```sh\n(.*?)```", section, re.S):
        for line in block.splitlines(keepends=True):
            pending += line
            quotes = pending.split(" # ")[0].count("'")
            if not pending.endswith(("\\\n", "|\n")) and quotes % 2 == 0:
                commands.append(pending)
                pending = ""
    assert commands
    return commands


class Reader:
    """Someone at a terminal. What needs a kubelet is handed to the stand-ins."""

    def __init__(self, api, kubelet, settle):
        self.api, self.kubelet, self._settle = api, kubelet, settle
        self.given = {"IMAGE": "localhost/edgeproxy", "API_SERVER": API_URL, "TAG": "next"}
        self.last_command = self._assignments = ""

    def follow(self, page, heading):
        """Returns what the last command printed."""
        printed = ""
        for command in commands_under(page, heading):
            self.last_command = command
            if assignment := re.match(r"(\w+)=", command):
                if assignment[1] not in self.given:
                    self._assignments += command
            elif waited_for := re.search(r"-n (\S+) rollout status (\w+)/(\S+)", command):
                namespace, kind, name = waited_for.groups()
                self.api.request("GET", f"/apis/apps/v1/namespaces/{namespace}/{kind}s/{name}")
                self.sync()
            elif inside := re.search(r" exec daemonset/(\S+) -- (.*)", command):
                done = self.kubelet.pods[inside[1]].exec(*shlex.split(inside[2]))
                assert done.returncode == 0, done.stdout + done.stderr
                printed = done.stdout
            else:
                printed = self.type(self._assignments + command)
        self.sync()
        return printed

    def sync(self):
        self.kubelet.sync()
        self._settle()

    def type(self, command):
        environment = os.environ | self.given | {"KUBECONFIG": self.api.kubeconfig, "HOME": self.api.folder}
        with self.api.netns.entered():
            done = subprocess.run(
                ["bash", "-eu", "-o", "pipefail", "-c", command],
                cwd=ROOT,
                env=environment,
                capture_output=True,
                text=True,
            )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout
