"""`edgeproxy group`. The hub's libraries are imported late, so that `--help` stays quick."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from edgeproxy.cli import flags, group_output, tables
from edgeproxy.cli.values import Value
from edgeproxy.cluster import names
from edgeproxy.hub.plan.objects import NODE_GROUP, FieldError, Object
from edgeproxy.hub.plan.pools import parse_pool
from edgeproxy.hub.plan.selectors import check_labels
from edgeproxy.hub.plan.survey import Survey
from edgeproxy.runtime.errors import FatalError

_T = TypeVar("_T")

_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?")  # Both an object's name and a label's value.


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a name of at most 63 lower-case letters, digits, '-' and '.'")
    return text


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not KEY=VALUE")
    check_labels({key: value}, text)
    return key, value


def _pool(text: str) -> str:
    try:
        if text.strip():
            parse_pool(text)
    except FieldError as error:
        raise ValueError(error.fault.cause) from None
    return text.strip()


_reading = flags.together(flags.kubeconfig, flags.scope, flags.output)
_writing = flags.together(
    click.argument("name", type=Value("name", _name)),
    flags.kubeconfig,
    flags.flag(
        "--dry-run", "Have the API server check it, say what would happen, and change nothing.", is_flag=True
    ),
    flags.output,
)
_settings = flags.together(
    flags.flag("--node", "Add this node. Repeatable.", metavar="NAME", multiple=True),
    flags.flag(
        "--match-label",
        "Add the nodes that have all such labels. Repeatable.",
        type=Value("key=value", _label),
        multiple=True,
    ),
    flags.flag(
        "--gateway-pool",
        "Addresses for gateways, as in 192.0.2.10-192.0.2.19,192.0.2.64/28. Empty: none.",
        type=Value("ranges", _pool),
    ),
)


@click.group()
def group() -> None:
    """Manage node groups. These commands use kubectl's cluster, and never prompt."""


@group.command("list")
@_reading
def list_groups(**given: Any) -> None:
    """List the groups, whether a NodeGroup or only labels make them."""
    survey = _survey(given, with_services=False)
    _print(given, [survey.summary(name) for name in sorted(survey.members)], group_output.print_summaries)


@group.command()
@click.argument("name")
@_reading
def show(name: str, **given: Any) -> None:
    """Draw a group's nodes, gateway and Services."""
    survey = _survey(given, with_services=True)
    if name not in survey.members:
        raise FatalError(f"there is no group {name!r}: see `edgeproxy group list`")
    _print(given, survey.detail(name), group_output.print_detail)


@group.command()
@_reading
def validate(**given: Any) -> None:
    """Find overlaps, empty groups, cut-off Services, and slices that crash cloudcore. Exits 1 if any."""
    findings = _survey(given, with_services=True).findings()
    _print(given, findings, group_output.print_findings)
    click.get_current_context().exit(1 if findings else 0)


@group.command()
@_writing
@_settings
def create(name: str, **given: Any) -> None:
    """Create a NodeGroup."""

    def edit(old: Object | None) -> Object:
        if old:
            raise FatalError(f"NodeGroup {name} exists already: use `edgeproxy group update`")
        return _edited(
            {"apiVersion": NODE_GROUP.api_version, "kind": NODE_GROUP.name, "metadata": {"name": name}}, given
        )

    _change(name, edit, given)


@group.command()
@_writing
@_settings
@flags.flag("--remove-node", "Take this node off the list. Repeatable.", metavar="NAME", multiple=True)
@flags.flag("--remove-match-label", "Stop asking for this label. Repeatable.", metavar="KEY", multiple=True)
def update(name: str, **given: Any) -> None:
    """Change a NodeGroup. What no flag names stays as it is."""
    _change(name, lambda old: _edited(_existing(name, old), given), given)


@group.command()
@_writing
def delete(name: str, **given: Any) -> None:
    """Delete a NodeGroup, which frees its nodes."""

    def edit(old: Object | None) -> None:
        _existing(name, old)

    _change(name, edit, given)


def _existing(name: str, found: Object | None) -> Object:
    if found is None:
        raise FatalError(f"there is no NodeGroup {name}: see `edgeproxy group list`")
    return found


def _edited(old: Object, given: Mapping[str, Any]) -> Object:
    new = copy.deepcopy(old)
    spec = new.setdefault("spec", {})
    for field, added, removed in (
        ("nodes", dict.fromkeys(given["node"]), given.get("remove_node", ())),
        ("matchLabels", dict(given["match_label"]), given.get("remove_match_label", ())),
    ):
        if not added and not removed:
            continue
        present = spec.pop(field, None) or {}
        entries = dict.fromkeys(present) if field == "nodes" else present
        if absent := [each for each in removed if each not in entries]:
            raise FatalError(
                f"spec.{field} of NodeGroup {new['metadata']['name']} does not have {absent[0]!r}"
            )
        # The last label takes the field with it: an empty `matchLabels` would select every node.
        if entries := {key: value for key, value in entries.items() if key not in removed} | added:
            spec[field] = list(entries) if field == "nodes" else entries
    if given["gateway_pool"]:
        new["metadata"].setdefault("annotations", {})[names.GATEWAY_POOL] = given["gateway_pool"]
    elif given["gateway_pool"] is not None:
        new["metadata"].get("annotations", {}).pop(names.GATEWAY_POOL, None)
    return new


def _survey(given: Mapping[str, Any], with_services: bool) -> Survey:
    from edgeproxy.hub import group_admin
    from edgeproxy.hub.kube.client import run_command

    return run_command(group_admin.survey(given["kubeconfig"], flags.to_config(given).policy, with_services))


def _change(name: str, edit: Callable[[Object | None], Object | None], given: Mapping[str, Any]) -> None:
    from edgeproxy.hub import group_admin
    from edgeproxy.hub.kube.client import run_command

    outcome = run_command(group_admin.change(given["kubeconfig"], name, edit, given["dry_run"]))
    _print(given, outcome, group_output.print_outcome)


def _print(given: Mapping[str, Any], report: _T, for_people: Callable[[_T], None]) -> None:
    (tables.print_json if given["output"] == "json" else for_people)(report)
