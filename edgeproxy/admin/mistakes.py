"""Reports scopes that cannot be read. The view only notes them, since it cannot log."""

from edgeproxy.cluster.names import SCOPE
from edgeproxy.cluster.records import Namespace, Record, Service
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.problems import ObjectRef
from edgeproxy.scope.choice import ScopedService
from edgeproxy.scope.tiers import ScopeError, parse_tiers

_INHERITED = "Namespace annotation"  # Told once, for the Namespace, and not for each of its Services.


def report_unreadable_scopes(context: Context) -> None:
    def report(about: Service | Namespace, message: str) -> None:
        namespace, name = about.key
        context.problems.set(
            "UnreadableScope", ObjectRef(type(about).__name__, namespace, name, about.uid), message
        )

    def service_changed(old: ScopedService | None, new: ScopedService | None) -> None:
        if new and new.scope.warnings:
            report(
                new.service, "; ".join(each for each in new.scope.warnings if not each.startswith(_INHERITED))
            )
        elif old and old.scope.warnings:
            report(old.service, "")

    def object_changed(old: Record | None, new: Record | None) -> None:
        if isinstance(namespace := new or old, Namespace):
            report(namespace, _fault_in(namespace.scope) if new else "")

    context.view.observers.append(service_changed)
    context.store.observers.append(object_changed)


def _fault_in(scope: str | None) -> str:
    try:
        if scope is not None:
            parse_tiers(scope)
    except ScopeError as error:
        return f"{_INHERITED} {SCOPE}: {error}; using group"
    return ""
