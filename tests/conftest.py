"""Every test runs inside the lab's sandbox, with the real Kubernetes programs on PATH."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from edgeproxy.lab import pace, sandbox

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if not sandbox.inside():
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:{ROOT / '.tools/bin'}"
        sandbox.reenter([sys.executable, "-m", "pytest", *config.invocation_params.args])
    if config.option.timeout is None:
        config.option.timeout = pace.scaled(float(config.getini("timeout")))


def pytest_report_header():
    return f"{pace.VARIABLE}={pace.slowdown():g}: the lab's time limits are stretched by that factor"
