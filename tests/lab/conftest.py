import pytest

from edgeproxy.host import tc
from edgeproxy.host.links import index_of
from edgeproxy.host.netlink import Netlink
from edgeproxy.lab.manifest_folder import ManifestFolder
from edgeproxy.lab.network import Host, Lab, Pod
from tests.lab.control_plane import ControlPlane


@pytest.fixture(scope="session", autouse=True)
def links_with_qdisc():
    """A pod's link drops packets while the agent adds its qdisc, which would fail any test now and then.

    So pods come with one. The tests of that moment use `bare_links`, or run on the real nodes.
    """

    def plug_in(pod):
        Host._plug_in(pod)
        with pod.node.entered(), Netlink() as kernel:
            tc.add_qdisc(kernel, index_of(pod.port), "clsact")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pod, "_plug_in", plug_in)
        yield


@pytest.fixture
def bare_links(monkeypatch):
    monkeypatch.setattr(Pod, "_plug_in", Host._plug_in)


@pytest.fixture(scope="session")
def shared_control_plane():
    """One for each test process. A test that stops it, or installs things in it, makes its own."""
    control_plane = ControlPlane()
    yield control_plane
    control_plane.close()


@pytest.fixture
def api(shared_control_plane):
    """A real API server with no objects of ours in it. It is the cloud of the test's `lab`."""
    shared_control_plane.reset()
    return shared_control_plane


@pytest.fixture
def lab(request):
    cloud = request.getfixturevalue("api").netns if "api" in request.fixturenames else None
    with Lab(cloud) as made:
        yield made


@pytest.fixture
def manifests(lab):
    """In place of `api`, for a test that needs no API server."""
    return ManifestFolder(lab.folder / "manifests")


@pytest.fixture
def no_kernel_dns(monkeypatch):
    """For tests of the agent's own listeners, whose faults the kernel's answers would hide."""
    monkeypatch.setenv("EDGEPROXY_DNS_KERNEL", "off")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failed test shows the end of each log in its lab."""
    report = yield
    if report.failed:
        # A fixture may be the lab, or hold it, or hold a node of it.
        values = getattr(item, "funcargs", {}).values()
        labs = [getattr(getattr(value, "node", value), "lab", value) for value in values]
        for folder in {each.folder for each in labs if isinstance(each, Lab)}:
            for log in sorted(folder.glob("*.log")):
                report.sections.append((log.name, log.read_text(errors="replace")[-3000:]))
    return report
