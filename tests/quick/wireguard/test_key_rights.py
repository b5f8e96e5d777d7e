"""When the chart lets agents write to Nodes. tests/lab/wireguard/test_keys.py tries the policy itself."""

import subprocess

import pytest
import yaml

from tests.quick.admin.test_chart import API, DAEMONSET

ON = ("--set=wireguard.mode=all", "--set=wireguard.rendezvous={cloud=192.0.2.1:4795}")


@pytest.mark.parametrize(
    ("options", "granted"),
    [
        ((), False),
        ((*ON, "--kube-version=1.29.9"), False),
        ((*ON, "--kube-version=v1.30.0-eks-1"), True),
        ((*ON, "--set=cleanup=true"), False),
    ],
)
def test_the_write_comes_only_with_the_feature_and_the_policy(options, granted):
    command = ["helm", "template", "edgeproxy", DAEMONSET / "chart", f"--set={API}", *options]
    rendered = list(yaml.safe_load_all(subprocess.check_output(command)))
    rules = [rule for each in rendered for rule in each.get("rules", ())]
    assert any("patch" in rule["verbs"] for rule in rules) == granted
    assert sum(each["kind"].startswith("ValidatingAdmissionPolicy") for each in rendered) == 2 * granted
