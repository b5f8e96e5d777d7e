"""A seeded taste of `make fuzz`."""

import os
import re
import subprocess
import sys

from tests.fuzz.targets import TARGETS

PLANTED_BUG = """
import sys, atheris
from tests.fuzz.run import fuzz

@atheris.instrument_func
def parser(data):
    if len(data) > 2 and data[0] == 7 and data[1] == 8 and data[2] == 9:
        raise IndexError

sys.exit(not fuzz("planted", parser, [b"abc"], ["-runs=5000000", "-seed=1"], sys.argv[1]))
"""


def python(root, *arguments):
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=root, env=environment, capture_output=True, text=True
    )


def test_every_target_holds_and_is_guided_by_coverage(pytestconfig, tmp_path):
    done = python(
        pytestconfig.rootpath, "tests/fuzz/run.py", "--runs=1500", "--seed=1", f"--findings={tmp_path}"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^(\w+): #1500\s+DONE\s+cov: [1-9]", done.stdout, re.M) == list(TARGETS)


def test_a_planted_bug_is_found_and_saved(pytestconfig, tmp_path):
    done = python(pytestconfig.rootpath, "-c", PLANTED_BUG, tmp_path)
    assert (done.returncode, "IndexError" in done.stdout) == (1, True)
    assert [each.read_bytes()[:3] for each in tmp_path.iterdir()] == [b"\7\10\11"]
