"""The code of the last release, for tests of working beside it and taking over from it."""

import subprocess
from pathlib import Path

COMMIT = "d1f085c"


def environment(lab):
    """What makes `edgeproxy` that release. It comes from the repository's history."""
    folder = lab.folder / "release"
    if not folder.exists():
        folder.mkdir()
        git = ("git", "-c", "safe.directory=*", "-C", Path(__file__).parents[2])
        archive = subprocess.run([*git, "archive", COMMIT, "edgeproxy"], capture_output=True, check=True)
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}
