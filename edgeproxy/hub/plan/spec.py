"""An EdgeApplication's targets and overriders, and the parts of a manifest that the hub edits."""

from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from edgeproxy.hub.plan.objects import MAX_DEPTH, FieldError, Object
from edgeproxy.hub.plan.selectors import Selector

_T = TypeVar("_T")


def without_nulls(value: Any, field: str, depth: int = 0) -> Any:
    """A deep copy. Generated manifests hold nulls, which a merge patch would read as deletions."""
    if depth > MAX_DEPTH:
        raise FieldError(field, f"it is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        return {key: without_nulls(each, field, depth + 1) for key, each in value.items() if each is not None}
    return [without_nulls(each, field, depth + 1) for each in value] if isinstance(value, list) else value


def read(value: Any, shape: type[_T], field: str) -> _T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        raise FieldError(field + path.rstrip("`"), cause) from None


class _Api(Struct, frozen=True, rename="camel"):
    """Unknown fields are ignored here, and left to the API server."""


class Predicate(_Api, frozen=True):
    path: str


class ImageOverrider(_Api, frozen=True):
    component: Literal["Registry", "Repository", "Tag"]
    operator: Literal["add", "remove", "replace"]
    value: str = ""
    predicate: Predicate | None = None


class EnvOverrider(_Api, frozen=True):
    container_name: str
    operator: Literal["add", "remove", "replace"]
    value: tuple[Object, ...] = ()


class WordsOverrider(_Api, frozen=True):
    container_name: str
    operator: Literal["add", "remove"]
    value: tuple[str, ...] = ()


class Resources(_Api, frozen=True):
    requests: Object = {}
    limits: Object = {}


class ResourcesOverrider(_Api, frozen=True):
    container_name: str
    value: Resources = Resources()


class Overriders(_Api, frozen=True):
    replicas: int | None = None
    image_overriders: tuple[ImageOverrider, ...] = ()
    env_overriders: tuple[EnvOverrider, ...] = ()
    command_overriders: tuple[WordsOverrider, ...] = ()
    args_overriders: tuple[WordsOverrider, ...] = ()
    resources_overriders: tuple[ResourcesOverrider, ...] = ()


class GroupEntry(_Api, frozen=True):
    name: str
    overriders: Overriders = Overriders()


class LabelsEntry(_Api, frozen=True):
    label_selector: Selector = Selector()
    overriders: Overriders = Overriders()


# The rest only checks a manifest's shape, so that the edits that follow cannot stumble.


class _Labelled(_Api, frozen=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Metadata(_Labelled, frozen=True, kw_only=True):
    name: str
    namespace: str = ""


class Manifest(_Api, frozen=True):
    api_version: str
    kind: str
    metadata: _Metadata


class Named(_Api, frozen=True):
    name: str


class _Container(Named, frozen=True):
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Named, ...] = ()
    resources: Resources = Resources()


class _Term(_Api, frozen=True):
    match_expressions: tuple[Object, ...] = ()


class _Terms(_Api, frozen=True):
    node_selector_terms: tuple[_Term, ...] = ()


class _NodeAffinity(_Api, frozen=True):
    required_during_scheduling_ignored_during_execution: _Terms = _Terms()


class _Affinity(_Api, frozen=True):
    node_affinity: _NodeAffinity = _NodeAffinity()


class _PodSpec(_Api, frozen=True):
    containers: tuple[_Container, ...]
    init_containers: tuple[_Container, ...] = ()
    node_selector: dict[str, str] = {}
    affinity: _Affinity = _Affinity()
    topology_spread_constraints: tuple[Object, ...] = ()


class _PodTemplate(_Api, frozen=True):
    spec: _PodSpec
    metadata: _Labelled = _Labelled()


class _WorkloadSpec(_Api, frozen=True):
    selector: Selector
    template: _PodTemplate
    replicas: int = 1


class Workload(_Api, frozen=True):
    spec: _WorkloadSpec
