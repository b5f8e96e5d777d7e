"""Our text format, beside that of Prometheus's own client library."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from edgeproxy.admin.exposition import Metric, process_metrics, render


@given(st.text(), st.text('\\"\n{},= n'), st.integers(0, 999_999))
def test_any_label_is_written_as_the_library_writes_it(name, state, value):
    registry = CollectorRegistry()
    Gauge("thing", "Help.", ["state", "name"], registry=registry).labels(state, name).set(value)
    ours = Metric("thing", "gauge", "Help.", [("", {"state": state, "name": name}, value)])
    assert render([ours]) == generate_latest(registry)


def test_the_process_metrics_are_the_librarys():
    def read(text):
        families = text_string_to_metric_families(text.decode())
        return {(each.type, sample.name): sample.value for each in families for sample in each.samples}

    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    ours, theirs = read(render(process_metrics())), read(generate_latest(registry))
    assert ours == pytest.approx(theirs, rel=0.05, abs=1)
    start = ("gauge", "process_start_time_seconds")
    assert ours[start] == pytest.approx(theirs[start], rel=0, abs=2)
