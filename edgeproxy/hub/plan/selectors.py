"""Kubernetes label selectors: checking them, and matching them."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from edgeproxy.hub.plan.objects import FieldError
from edgeproxy.scope.tiers import LABEL_KEY

_VALUE_RULE = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"


class Requirement(Struct, frozen=True, omit_defaults=True):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class Selector(Struct, frozen=True, rename="camel"):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def requirements(self) -> list[Requirement]:
        exact = [Requirement(key, "In", (value,)) for key, value in sorted(self.match_labels.items())]
        return [*exact, *self.match_expressions]

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            each.matches(labels) for each in self.match_expressions
        )

    def check(self, field: str) -> None:
        check_labels(self.match_labels, f"{field}.matchLabels")
        for index, each in enumerate(self.match_expressions):
            at = f"{field}.matchExpressions[{index}]"
            if bool(each.values) != (each.operator in ("In", "NotIn")):
                raise FieldError(f"{at}.values", f"{each.operator} takes {'none' if each.values else 'some'}")
            for value in each.values or ("",):
                check_labels({each.key: value}, at)


def check_value(text: str, field: str) -> None:
    if "/" in text or not LABEL_KEY.fullmatch(text):  # A key without a prefix has a value's grammar.
        raise FieldError(field, f"{text[:80]!r} cannot be a label's value: that has {_VALUE_RULE}")


def check_labels(labels: Mapping[str, str], field: str) -> None:
    for key, value in labels.items():
        if not LABEL_KEY.fullmatch(key):
            raise FieldError(field, f"{key[:80]!r} is not a label key")
        if value:
            check_value(value, field)
