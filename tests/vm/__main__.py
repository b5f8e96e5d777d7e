"""Runs lab tests in an x86-64 guest: this machine's programs on one of Debian's kernels."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from edgeproxy.lab import pace
from tests.vm import guest

ROOT = Path(__file__).parents[2]
_LIMIT_SECONDS = 3600


def chosen_tests():
    lines = (
        line.partition("#")[0].strip() for line in (ROOT / "tests/vm/tests.txt").read_text().splitlines()
    )
    return [line for line in lines if line]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--debian", type=int, choices=(11, 12), default=12, help="whose kernel to boot")
    options, arguments = parser.parse_known_args()
    if not any(Path(each.partition("::")[0]).exists() for each in arguments if each):
        arguments += chosen_tests()
    needed = {Path("/usr"), Path("/etc"), ROOT}
    needed |= {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, ROOT / ".tools")}
    folders = {path: path for path in needed if not needed.intersection(path.parents)}
    env = {
        "PATH": f"{sys.prefix}/bin:/usr/bin:/usr/sbin:{ROOT}/.tools/bin",
        "HOME": "/root",
        "LANG": "C.UTF-8",
    }
    env[pace.VARIABLE] = os.environ.get(pace.VARIABLE, "")
    pytest = [sys.executable, "-m", "pytest", "-v", "--color=no", "-p", "tests.vm.old_nft", *arguments]
    # pytest would enter the sandbox by itself, but only after half a minute of imports that it then repeats.
    sandbox = "import sys; from edgeproxy.lab import sandbox; sandbox.reenter(sys.argv[1:])"
    command = f"cd {shlex.quote(str(ROOT))} && {shlex.join([sys.executable, '-c', sandbox, *pytest])}"
    return guest.run(options.debian, "amd64", folders, command, env, pace.measure() * _LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
