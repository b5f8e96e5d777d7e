"""JSON from the API server, which accepts nesting ten times deeper than Python can decode."""

import re
from typing import Any

import msgspec

from edgeproxy.hub.plan.objects import MAX_DEPTH, Object

_CUT_DEPTH = 2 * MAX_DEPTH  # What is left is still too deep for a manifest, so it is refused by name.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}]')
_OBJECT = msgspec.json.Decoder(dict[str, Any])


def decode(text: bytes) -> Object:
    """One object that is too deep must not make the whole list unreadable."""
    try:
        return _OBJECT.decode(text)
    except RecursionError:
        return _OBJECT.decode(_cut(text))


def _cut(text: bytes) -> bytes:
    kept, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        if token[0] in (b"[", b"{"):
            depth += 1
            if depth == _CUT_DEPTH:
                kept.append(text[start : token.start()] + b"[]")
        elif token[0] in (b"]", b"}"):
            if depth == _CUT_DEPTH:
                start = token.end()
            depth -= 1
    return b"".join(kept) + text[start:]
