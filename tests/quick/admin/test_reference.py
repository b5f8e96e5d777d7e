"""The reference and troubleshooting pages say what the code does. tests/lab/admin checks the metrics."""

import re

import pytest
import yaml

from edgeproxy.admin.doctor import wireguard
from edgeproxy.admin.doctor.checks import CHECKS
from edgeproxy.cluster import names
from edgeproxy.hub import names as hub_names
from tests.quick.admin.reference import PAGE, written_anew
from tests.quick.admin.test_alerts import alert_names

ROOT = PAGE.parent.parent


def first_column(page, heading):
    section = re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", (ROOT / "docs" / page).read_text(), re.M | re.S)[
        1
    ]
    return {word for cell in re.findall(r"^\|(.*?)\|", section, re.M) for word in re.findall("`(.*?)`", cell)}


def test_commands_and_flags():
    assert PAGE.read_text() == written_anew(), "run `python tests/quick/admin/reference.py`"


def test_annotations_and_labels():
    constants = [
        value for module in (names, hub_names) for key, value in vars(module).items() if key.isupper()
    ]
    keys = {each for each in constants if isinstance(each, str)} | set(names.GROUP_LABELS)
    keys.remove(names.PER_GROUP)  # A value.
    assert first_column("reference.md", "Annotations and labels") == keys


def test_problems():
    source = "".join(
        path.read_text() for path in (ROOT / "edgeproxy").rglob("*.py") if "hub" not in path.parts
    )
    raised = set(re.findall(r'(?:problems\.(?:report|set)\(\s*|\breason = |faults\[)"([A-Z]\w+)"', source))
    documented = first_column("troubleshooting.md", "Problems")
    assert len(raised) > 20 and raised - documented == set()
    assert [each for each in documented if f'"{each}"' not in source] == []


def test_doctors_checks_and_alerts():
    assert first_column("troubleshooting.md", "What doctor checks") == {*CHECKS, *wireguard.CHECKS}
    assert first_column("troubleshooting.md", "Alerts") == set(alert_names())


@pytest.mark.parametrize("page", ["install.md", "migrate-kube-proxy.md", "migrate-edgemesh.md"])
def test_chart_values_that_a_page_names_exist(page):
    values = yaml.safe_load((ROOT / "daemonset/chart/values.yaml").read_text())
    named = re.findall(
        r"`(scope|proxy|dns|hub|prometheusOperator)\.(\w+)", (ROOT / "docs" / page).read_text()
    )
    assert named and [each for each in named if each[1] not in values[each[0]]] == []
