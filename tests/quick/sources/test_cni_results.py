"""Which of libcni's result files gives a pod its address."""

import json
import os
import time

import pytest

from edgeproxy.runtime.config import Config
from edgeproxy.runtime.context import State
from edgeproxy.scope.findings import values_of
from edgeproxy.sources.cni_results import CniResults

YEAR = 365 * 86400


def write(folder, name, *addresses, age=0, **fields):
    arguments = [["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", "till"]]
    content = {
        "ifName": "eth0",
        "cniArgs": arguments,
        "result": {"ips": [{"address": each} for each in addresses]},
    }
    (folder / name).write_text(json.dumps(content | fields))
    os.utime(folder / name, (time.time() - age,) * 2)


def found(folder):
    context = State(Config("here", cni_results=folder))
    CniResults(folder, context.findings).load()
    return values_of(context.findings.latest.pod_addresses)


def test_only_the_pods_own_interface_counts(tmp_path):
    write(tmp_path, "pods", "10.244.0.5/24", "fd44:0::5/64", age=2)
    write(tmp_path, "second-network", "192.168.9.9/24", ifName="net1")
    write(tmp_path, "loopback", "127.0.0.1/8", networkName="cni-loopback")
    write(tmp_path, "not-a-pod", "10.88.0.2/16", cniArgs=[])
    write(tmp_path, "no-address", "nonsense")
    (tmp_path / "half-written").write_text('{"ifName": "et')
    os.mkfifo(tmp_path / "pipe")
    assert found(tmp_path) == {("shop", "till"): ("10.244.0.5", "fd44::5")}


@pytest.mark.parametrize("age", [2, YEAR, -YEAR], ids=["restarted", "rebooted", "clock-went-back"])
def test_a_sandbox_that_was_never_torn_down_loses(tmp_path, age):
    write(tmp_path, "a-live", "10.244.0.6/24")
    write(tmp_path, "z-stale", "10.244.0.5/24", age=age)
    assert found(tmp_path) == {("shop", "till"): ("10.244.0.6",)}


def test_an_address_belongs_to_the_pod_that_got_it_last(tmp_path):
    write(tmp_path, "stale", "10.244.0.5/24", age=YEAR)
    write(tmp_path, "live", "10.244.0.5/24", cniArgs=[["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", "db"]])
    assert found(tmp_path) == {("shop", "db"): ("10.244.0.5",)}


def test_a_missing_folder_corrects_nothing(tmp_path):
    assert found(tmp_path / "missing") == {}


def on_links(*links, address):
    interfaces = [*({"name": each} for each in links), {"name": "eth0"}, {"name": "net1", "sandbox": "/ns"}]
    return {"result": {"ips": [{"address": address}], "interfaces": interfaces}}


def test_whatever_the_clock_says_a_sandbox_runs_only_while_its_links_exist(tmp_path):
    write(tmp_path, "before-the-reboot", **on_links("lo", "veth-lost", address="10.244.0.5/24"))
    assert found(tmp_path) == {}
    write(tmp_path, "before-the-clock-was-set", age=YEAR, **on_links("lo", address="10.244.0.6/24"))
    assert found(tmp_path) == {("shop", "till"): ("10.244.0.6",)}


@pytest.mark.parametrize(("links", "runs"), [(["lo"], True), ([], False)])
def test_deleting_a_file_does_not_end_a_sandbox_whose_link_remains(tmp_path, links, runs):
    write(tmp_path, "live", **on_links(*links, address="10.244.0.6/24"))
    publisher = State(Config("here")).findings
    results = CniResults(tmp_path, publisher)
    results.load()
    (tmp_path / "live").unlink()
    results.load()
    assert bool(publisher.latest.pod_addresses) == runs
