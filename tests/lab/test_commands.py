"""The commands as a newcomer meets them."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from edgeproxy.lab import demo
from edgeproxy.runtime.errors import FatalError

ROOT = Path(__file__).parents[2]


def test_the_demo_runs_from_a_wheel_with_a_shell(tmp_path, monkeypatch):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.delenv("EDGEPROXY_IN_SANDBOX")
    before = Path("/etc/resolv.conf").read_text()
    typed = "curl -s till; dig +short +search web\n"
    done = subprocess.run(
        ["edgeproxy", "demo", "--shell"], cwd=tmp_path, input=typed, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "web@kiosk-2 (relayed)" in done.stdout and "Every answer was right" in done.stdout
    assert done.stdout.endswith("web@shop-1\n10.96.0.20\n")
    assert Path("/etc/resolv.conf").read_text() == before


def test_the_demo_fails_on_a_wrong_answer(monkeypatch, capsys):
    monkeypatch.setenv("EDGEPROXY_DEFAULT_SCOPE", "cluster")
    monkeypatch.setattr(demo, "_PATIENCE_SECONDS", 0)
    with pytest.raises(FatalError, match="answers were wrong"):
        demo.play(shell=False)
    assert "WRONG: expected web@factory-1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("run --backnd nftables", "--backend"),
        ("run --default-scope grop", "'grop' is not one of node, group"),
        ("run --cluster-cidr 10.0.0.0/40", "--cluster-cidr"),
        ("run --upstream 192.0.2.1:0", "needs a port from 1 to 65535"),
        ("run --stub-domain corp.test", "SUFFIX=ADDR"),
        ("run --dns-address 0.0.0.0", "cannot be put on an interface"),
        ("run --api-server 192.0.2.1", "is not a URL"),
        ("run --manifests /no/such/folder", "does not exist"),
        ("run --manifests . --api-server http://127.0.0.1:1", "give only one of"),
        ("run --no-dns --no-proxy", "leaves nothing to do"),
        ("launch", "No such command"),
    ],
)
def test_a_wrong_flag_gets_one_line(lab, arguments, advice):
    done = lab.cloud.attempt("edgeproxy", *arguments.split())
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert advice in done.stderr


def test_a_missing_capability_gets_one_line(lab, manifests):
    done = lab.cloud.attempt(
        "setpriv", "--bounding-set=-net_admin", "edgeproxy", "run", *manifests.agent_flags
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "missing the capability NET_ADMIN: run as root" in done.stderr


def test_a_missing_library_gets_one_line(lab, manifests):
    without = "import sys; sys.modules['uvloop'] = None; from edgeproxy.cli.main import main; main()"
    done = lab.cloud.attempt(sys.executable, "-c", without, "run", *manifests.agent_flags)
    assert (done.returncode, done.stderr) == (
        1,
        "edgeproxy: the Python library uvloop is missing: reinstall edgeproxy with pip\n",
    )


def test_cleanup_removes_the_draft_that_a_failed_save_left(lab):
    node = lab.site("shop").node("a")
    node.state_dir.mkdir(exist_ok=True)
    for name in ("site.json", "site.json.new", "notes"):
        (node.state_dir / name).touch()
    node.run("edgeproxy", "cleanup", "--state-dir", node.state_dir)
    assert [path.name for path in node.state_dir.iterdir()] == ["notes"]
