"""Coverage-guided fuzzing of edgeproxy's parsers, one after another. An input that breaks one is saved."""

import argparse
import ctypes
import logging
import os
import sys
import tempfile
from pathlib import Path

import atheris

INPUT_SECONDS = 60  # One input that takes longer is a hang.


def fuzz(name, function, seeds, flags, findings):
    """Return whether the target held. libFuzzer ends its process, so each target gets one."""
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryFile("w+", errors="replace") as log:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        if not (child := os.fork()):
            try:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                atheris.Setup([name, corpus, f"-artifact_prefix={findings}/{name}-", *flags], function)
                atheris.Fuzz()
            finally:
                ctypes.CDLL(None).exit(1)  # libFuzzer saves the input from an atexit handler of C's.
        held = os.waitpid(child, 0)[1] == 0
        log.seek(0)
        lines = log.read().splitlines()
    report = [line for line in lines if "DONE" in line] if held else ["FAILED", *lines[-40:]]
    print(f"{name}:", "\n".join(report), flush=True)
    return held


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="by default, all")
    parser.add_argument("--seconds", type=int, default=60, help="for all targets together")
    parser.add_argument("--runs", type=int, help="inputs for each target, in place of --seconds")
    parser.add_argument("--seed", type=int, default=0, help="0 means a random one")
    parser.add_argument("--findings", type=Path, default=tempfile.gettempdir(), help="where inputs are saved")
    parser.add_argument("--replay", type=Path, help="give this saved input to the targets, and no other")
    arguments = parser.parse_args()

    sys.path.insert(0, str(Path(__file__).parents[2]))
    logging.disable()
    with atheris.instrument_imports(include=["edgeproxy"]):
        from tests.fuzz.targets import TARGETS
    names = arguments.targets or list(TARGETS)
    if unknown := set(names) - set(TARGETS):
        parser.error(f"no target {unknown.pop()}; there are {', '.join(TARGETS)}")
    if arguments.replay:
        for name in names:
            TARGETS[name][0](arguments.replay.read_bytes())
        return 0
    seconds = max(1, arguments.seconds // len(names))
    length = f"-runs={arguments.runs}" if arguments.runs else f"-max_total_time={seconds}"
    flags = [length, f"-seed={arguments.seed}", f"-timeout={INPUT_SECONDS}"]
    return sum(not fuzz(name, *TARGETS[name], flags, arguments.findings) for name in names)


if __name__ == "__main__":
    sys.exit(main())
