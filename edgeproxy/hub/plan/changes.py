"""Whether a live object is as desired, and the JSON merge patch that makes it so.

An annotation records the digest of what was last written, and the keys of its maps. So a restarted hub
knows that an object is current, and which fields a new template has dropped.

This is not server-side apply, which would keep a container or variable that someone added to a list,
and would take over an object of the same name that is not ours. A merge patch replaces lists whole, and
leaves alone the map keys that we never set, such as an autoscaler's `replicas`.
"""

import re
from decimal import Decimal
from typing import Any

import msgspec

from edgeproxy.hub.names import APPLIED
from edgeproxy.hub.plan.objects import Object, annotations_of, dig, digest

_EXACT_MAPS = {"selector", "nodeSelector", "data", "binaryData"}  # Here an added key changes the meaning.
_SHARED_MAPS = {"metadata", "labels", "annotations"}  # Others write here too, so we remove only our keys.
_QUANTITY_MAPS = {"requests", "limits"}
_QUANTITY = re.compile(r"(\d*\.?\d+(?:[eE][-+]?\d{1,2})?)([numkMGTPE]|[KMGTPE]i)?")
_UNITS = {unit: Decimal(1000) ** power for power, unit in enumerate("num kMGTPE", -3)}
_UNITS |= {f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)}


def stamp(desired: Object) -> None:
    record = {"digest": digest(desired), "fields": _keys(_patchable(desired))}
    desired["metadata"]["annotations"][APPLIED] = msgspec.json.encode(record, order="sorted").decode()


def is_current(live: Object, desired: Object) -> bool:
    """Whether it was last written from this very template, though it may have drifted since."""
    return annotations_of(live).get(APPLIED) == annotations_of(desired)[APPLIED]


def patch_for(live: Object, desired: Object) -> Object | None:
    wanted = _patchable(desired)
    if _covers(live, wanted):
        return None
    try:
        written = dig(msgspec.json.decode(annotations_of(live).get(APPLIED, "{}")), "fields")
    except (msgspec.DecodeError, RecursionError):
        written = None
    patch = _merge(wanted, written, live)
    for key in ("strategy", "updateStrategy"):
        if dig(patch, "spec", key, "type") in ("Recreate", "OnDelete"):
            patch["spec"][key].setdefault("rollingUpdate", None)  # A default that these types forbid.
    return patch


def _patchable(desired: Object) -> Object:
    content = {key: value for key, value in desired.items() if key not in ("apiVersion", "kind")}
    return content | {"metadata": {key: desired["metadata"][key] for key in ("labels", "annotations")}}


def _keys(value: Any) -> Any:
    return {key: _keys(each) for key, each in value.items()} if isinstance(value, dict) else 0


def _merge(wanted: Object, written: Any, live: Any, exact: bool = False) -> Object:
    patch: Object = dict.fromkeys(live) if exact and isinstance(live, dict) else {}
    for key, below in written.items() if isinstance(written, dict) else ():
        if key not in wanted:
            patch[key] = _merge({}, below, None) if key in _SHARED_MAPS and isinstance(below, dict) else None
    for key, value in wanted.items():
        nested = isinstance(value, dict)
        patch[key] = _merge(value, dig(written, key), dig(live, key), key in _EXACT_MAPS) if nested else value
    return patch


def _covers(live: Any, wanted: Any, key: str = "", in_list: bool = False) -> bool:
    """Allows for what the API server does: it adds defaults, omits empty values and rewrites quantities."""
    if live == wanted:
        return True
    if isinstance(wanted, list):
        items = live or []
        if not isinstance(items, list) or len(items) != len(wanted):
            return False
        return all(_covers(ours, theirs, in_list=True) for ours, theirs in zip(items, wanted, strict=True))
    if not isinstance(wanted, dict):
        return (live is None and not wanted) or (key in ("sizeLimit", "divisor") and _same(live, wanted))
    if not isinstance(live := live or {}, dict):
        return False
    if key in _QUANTITY_MAPS:
        return all(_same(live.get(name), amount) for name, amount in wanted.items())
    # The server never fills in a list inside a list's item. So an extra one, such as `env`, is drift.
    added = (live[name] for name in live.keys() - wanted.keys())
    if any(key in _EXACT_MAPS or (in_list and isinstance(each, list)) for each in added):
        return False
    return all(_covers(live.get(name), value, name) for name, value in wanted.items())


def _same(one: object, other: object) -> bool:
    matches = [_QUANTITY.fullmatch(str(each)) for each in (one, other)]
    amounts = [Decimal(each[1]) * _UNITS[each[2] or " "] for each in matches if each]
    return one == other or (len(amounts) == 2 and amounts[0] == amounts[1])
