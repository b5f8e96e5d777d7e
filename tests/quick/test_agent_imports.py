"""What an ordinary agent must not import. Each would cost every node memory."""

import subprocess
import sys

HEAVY = {
    *("aiohttp", "click", "dnslib", "kubernetes_asyncio", "prometheus_client", "pyroute2", "yaml"),
    "typing_extensions",
    *("argparse", "email", "http.client", "multiprocessing", "pickle", "shutil", "tempfile"),
}

# The real command, up to the point where it would touch the kernel. It then loads what the agent loads late.
_AGENT = """
import gc, sys
from edgeproxy.host import capabilities

def report(*_):
    import edgeproxy.sources.api_source, edgeproxy.sources.platforms.kubeedge.source
    lingering = {each.__module__ for each in gc.get_objects() if isinstance(each, type)}
    print(*sys.modules, *lingering)
    sys.exit()

capabilities.require = report
from edgeproxy.cli.main import main
main()
"""


def imported_by(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    names = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return {*names, *(name.partition(".")[0] for name in names)}


def test_the_agent_holds_no_heavy_library():
    modules = imported_by(_AGENT, "run", "--node-name", "a", "--api-server", "http://127.0.0.1:1")
    assert "edgeproxy.admin.metrics" in modules
    assert modules & HEAVY == set()
    assert not [name for name in modules if name.startswith("edgeproxy.site.wireguard")]


def test_a_tunnel_loads_only_the_message_classes_of_pyroute2():
    modules = imported_by(
        "import sys; from edgeproxy.host import netlink, rtnetlink;"
        "rtnetlink.encode(netlink.LINK, ifname='a'); print(*sys.modules)"
    )
    assert "pyroute2.netlink" in modules and "pyroute2.iproute" not in modules
