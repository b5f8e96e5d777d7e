import itertools

import pytest

from tests.lab.hub.cloud import Cloud, until
from tests.quick.hub.samples import API

_numbers = itertools.count()


@pytest.fixture(scope="session")
def shared_cloud():
    """It has no controller manager, so tests play the workloads' statuses themselves."""
    cloud = Cloud()
    cloud.install_crds()
    yield cloud
    cloud.close()


@pytest.fixture
def cloud(shared_cloud):
    """With a running hub, and with no groups, nodes, applications or Services."""
    cloud = shared_cloud
    if not (cloud.hub and cloud.hub.running):
        cloud.start_hub()
    until(lambda: cloud.hub.output().count("controller has started") >= 4, "the hub to lead")
    logged = len(cloud.hub.output())
    hub = cloud.hub
    yield cloud
    print(hub.output()[logged:], cloud.hub.output() if cloud.hub is not hub else "")
    for each in cloud.request("GET", f"/apis/{API}/edgeapplications")["items"]:
        cloud.delete(each)
    cloud.request("DELETE", f"/apis/{API}/nodegroups")
    cloud.request("DELETE", "/api/v1/nodes")
    for each in cloud.request("GET", "/api/v1/services?fieldSelector=metadata.name!=kubernetes")["items"]:
        cloud.delete(each | {"apiVersion": "v1", "kind": "Service"})
    assert "Traceback" not in cloud.hub.output()
    assert "is forbidden: User" not in cloud.hub.output()


@pytest.fixture
def namespace(cloud):
    name = f"team-{next(_numbers)}"
    cloud.put({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    return name
