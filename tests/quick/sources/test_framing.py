"""Lists and watches, cut into pieces anywhere."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.sources.api.errors import BadReplyError, StatusError
from edgeproxy.sources.api.framing import EventSplitter, ListSplitter
from edgeproxy.sources.api.protobuf import FrameSplitter
from edgeproxy.sources.decode import SLICES

DECOYS = st.sampled_from(['},{"metadata":{', '"items":[{"metadata"', "]}", "\\", "\n", "é"])
ITEMS = st.lists(
    st.builds(
        lambda text, nested: {"metadata": {"note": text, "owners": [{"metadata": 1}] * nested}},
        DECOYS,
        st.integers(0, 3),
    ),
    max_size=12,
)
STYLES = st.sampled_from(
    [{"separators": (",", ":")}, {"sort_keys": True}, {"indent": 2, "ensure_ascii": False}]
)


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@given(ITEMS, STYLES, st.integers(1, 300))
def test_a_list_gives_each_item_once_however_it_is_cut(items, style, size):
    body = json.dumps(
        {"metadata": {"resourceVersion": "7", "continue": "next"}, "items": items}, **style
    ).encode()
    splitter = ListSplitter()
    early = [raw for piece in pieces(body, size) for raw in splitter.feed(piece)]
    rest, meta = splitter.finish()
    assert [json.loads(bytes(raw)) for raw in early + rest] == items
    assert (meta.resource_version, meta.next_page) == ("7", "next")


@pytest.mark.parametrize("opening", ["metadata", "apiVersion"])
def test_a_long_list_is_never_held(opening):
    item = {opening: "v1", "managedFields": [{opening: "v1"}] * 5, "filler": "x" * 1000}
    splitter = ListSplitter()
    for piece in pieces(json.dumps({"items": [item] * 2000}).encode(), 1 << 16):
        splitter.feed(piece)
    assert len(splitter.finish()[0]) == 1


@pytest.mark.parametrize("body", [b"", b'{"items":[{"a":1},{"a":2}', b'{"items":[{"a":1},,{"a":2}]}', b"[]"])
def test_a_list_that_is_not_whole_is_refused(body):
    splitter = ListSplitter()
    splitter.feed(body)
    with pytest.raises(BadReplyError):
        splitter.finish()


@given(ITEMS, st.integers(1, 300))
def test_a_watch_gives_each_event_once_however_it_is_cut(items, size):
    body = "".join(json.dumps({"type": "ADDED", "object": item}) + "\n" for item in items).encode()
    splitter = EventSplitter()
    assert [
        json.loads(bytes(each.object)) for piece in pieces(body, size) for each in splitter.feed(piece)
    ] == items


def delimited(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def frame(kind, message):
    event = delimited(1, kind) + delimited(2, delimited(1, b"k8s\0" + delimited(2, message)))
    return len(event).to_bytes(4) + event


def test_protobuf_events_come_whole_when_fed_byte_by_byte():
    body = frame(b"ADDED", delimited(1, delimited(1, b"web"))) + frame(b"ERROR", b"\x30\x9a\x03")
    splitter = FrameSplitter(SLICES)
    events = [
        (each.type, json.loads(bytes(each.object)))
        for piece in pieces(body, 1)
        for each in splitter.feed(piece)
    ]
    assert events == [("ADDED", {"metadata": {"name": "web"}}), ("ERROR", {"code": 410})]


@given(st.binary(max_size=60))
def test_any_protobuf_is_read_or_refused(message):
    try:
        (event,) = FrameSplitter(SLICES).feed(
            frame(b"ADDED", delimited(1, message) + delimited(2, message[:40]))
        )
    except BadReplyError as error:
        assert "not readable protobuf" in str(error)
    else:
        assert isinstance(json.loads(bytes(event.object)), dict)


def test_a_protobuf_event_is_refused_on_its_length_alone():
    with pytest.raises(BadReplyError, match="larger than 8 MiB"):
        list(FrameSplitter(SLICES).feed(b"\x7f\0\0\0"))


@pytest.mark.parametrize(
    ("header", "seconds"), [("3", 3), ("9" * 400, 300), ("-1", 0), ("tomorrow", 0), ("", 0)]
)
def test_retry_after(header, seconds):
    assert StatusError(429, "", header).retry_after == seconds
