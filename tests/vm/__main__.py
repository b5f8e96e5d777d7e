"""Boots one of Debian's kernels, and runs lab tests on it, or the demo from an image of `make image`."""

import argparse
import compileall
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from edgeproxy.lab import pace
from tests.vm import debian, guest

ROOT = Path(__file__).parents[2]
_LIMIT_SECONDS = 3600
_PLUGINS = ("-p", "tests.vm.plugin")
_ARCHITECTURES = {"amd64": "amd64", "arm64": "arm64", "armv7": "armhf"}  # Debian's name for each.


def collect(arguments):
    """The tests' ids. It also leaves compiled files, on which the guest would spend minutes at each boot."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    compileall.compile_dir(ROOT / "edgeproxy", quiet=1)
    command = [sys.executable, "-m", "pytest", "--collect-only", "--verbosity=-1", *_PLUGINS, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return [line for line in done.stdout.splitlines() if "::" in line]


def usual_tests():
    lines = (ROOT / "tests/vm/tests.txt").read_text().splitlines()
    rows = [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]
    known, chosen = collect(dict.fromkeys(file for file, _ in rows)), set()
    for file, pattern in rows:
        if not (found := set(filter(re.compile(f"{file}::.*(?:{pattern})").match, known))):
            sys.exit(f"tests/vm/tests.txt: no test of {file} matches {pattern}")
        chosen |= found
    return [each for each in known if each in chosen]


def run_demo(release, image):
    """The guest has only the image's files, and no br_netfilter, as on a newly installed machine."""
    folders = {Path("/", name): ROOT / "build/image" / image / name for name in ("usr", "etc", "opt")}
    if not all(map(Path.exists, folders.values())):
        sys.exit(f"first run: make image ARCHITECTURES={image}")
    env = {"PATH": "/opt/edgeproxy/bin:/usr/sbin:/usr/bin"}
    if image != "armv7":
        env["EDGEPROXY_DNS_KERNEL"] = "on"  # The demo then fails if the eBPF program does not load.
    return guest.run(release, _ARCHITECTURES[image], folders, "edgeproxy demo", env, _limit())


def run_tests(release, arguments):
    """The guest has this machine's programs."""
    debian.nft(11)
    if any(each.startswith("tests/") for each in arguments):
        collect(arguments)
    else:
        arguments += usual_tests()
    env = {
        "PATH": f"{sys.prefix}/bin:/usr/bin:/usr/sbin:{ROOT}/.tools/bin",
        "HOME": "/root",
        "LANG": "C.UTF-8",
    }
    env[pace.VARIABLE] = os.environ.get(pace.VARIABLE, "")
    pytest = [sys.executable, "-m", "pytest", "-v", "--color=no", *_PLUGINS, *arguments]
    # pytest would enter the sandbox by itself, but only after half a minute of imports that it then repeats.
    sandbox = "import sys; from edgeproxy.lab import sandbox; sandbox.reenter(sys.argv[1:])"
    # These load only when asked for, which a confined agent may not do. A node that needs them has them.
    command = f"modprobe --all br_netfilter ip_tables ip6_tables && cd {shlex.quote(str(ROOT))} && "
    command += shlex.join([sys.executable, "-c", sandbox, *pytest])
    return guest.run(release, "amd64", guest.own_folders(), command, env, _limit())


def _limit():
    return pace.measure() * _LIMIT_SECONDS


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("--debian", type=int, choices=(11, 12), default=12, help="whose kernel to boot")
    parser.add_argument("--image", choices=_ARCHITECTURES, help="run this image's demo, and no tests")
    options, arguments = parser.parse_known_args()
    return run_demo(options.debian, options.image) if options.image else run_tests(options.debian, arguments)


if __name__ == "__main__":
    sys.exit(main())
