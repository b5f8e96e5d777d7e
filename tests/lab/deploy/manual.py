"""Runs the commands of the docs as they are written."""

import os
import re
import subprocess
from pathlib import Path

from edgeproxy.lab.pace import scaled
from tests.lab.control_plane import API_URL

ROOT = Path(__file__).parents[3]


def commands_under(page, heading, clone=ROOT):
    """The shell commands between a heading and the next."""
    text = (clone / "docs" / page).read_text()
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
    """Someone at a terminal, in a clone, who has filled in the variables that the pages leave open."""

    def __init__(self, api):
        self.api, self.clone = api, ROOT
        self.given = {"IMAGE": "localhost/edgeproxy", "API_SERVER": API_URL, "TAG": "next"}
        self.last_command = self._assignments = ""

    def follow(self, page, heading):
        """Returns what the last command printed."""
        return self.follow_each(page, heading)[-1]

    def follow_each(self, page, heading):
        printed = []
        for command in commands_under(page, heading, self.clone):
            if assignment := re.match(r"(\w+)=", command):
                if assignment[1] not in self.given:
                    self._assignments += command
            else:
                printed.append(self.type(command))
        return printed

    def type(self, command):
        self.last_command = command
        environment = os.environ | self.given | {"KUBECONFIG": self.api.kubeconfig, "HOME": self.api.folder}
        with self.api.netns.entered():
            done = subprocess.run(
                ["bash", "-eu", "-o", "pipefail", "-c", self._assignments + command],
                cwd=self.clone,
                env=environment,
                capture_output=True,
                text=True,
                timeout=scaled(180),
            )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout


def complaints(doctors_report):
    return {line.split()[1] for line in doctors_report.splitlines() if line.startswith(("warning", "error"))}
