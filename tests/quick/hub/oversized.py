"""EdgeApplications that are small enough for etcd, and ask for far more than the hub may make."""

from tests.quick.hub.samples import application, workload

BIG = "x" * 690_000


def _many(count, **more):
    return [workload(**more) | {"metadata": {"name": f"web{number}"}} for number in range(count)]


def _rule(value, operator="add"):
    return {"containerName": "web", "operator": operator, "value": value}


def _overridden(workloads, **overriders):
    return application(*workloads, groups={"a": overriders}, name="oversized")


def _with_containers(count):
    return workload(pod={"containers": [{"name": "web", "image": "web"}] * count})


def huge_overrider():
    """699 KiB."""
    return _overridden(_many(1000), envOverriders=[_rule([{"name": "BIG", "value": BIG[:460_000]}])])


def _selector_in_every_term():
    terms = [{"matchFields": []}] * 5000
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    values = [f"v{number}" for number in range(50_000)]
    selector = {"matchExpressions": [{"key": "site", "operator": "In", "values": values}]}
    pod = {"affinity": {"nodeAffinity": required}}
    return application(workload(pod=pod), groups=(), labels=[{"labelSelector": selector}], name="oversized")


CASES = {
    "env": huge_overrider,
    "args": lambda: _overridden(_many(1000), argsOverriders=[_rule([BIG])]),
    "short words": lambda: _overridden(_many(30), commandOverriders=[_rule([""] * 100_000)]),
    "resources": lambda: _overridden(
        _many(1000), resourcesOverriders=[{"containerName": "web", "value": {"limits": {"cpu": BIG}}}]
    ),
    "image": lambda: _overridden(
        [_with_containers(5000)], imageOverriders=[{"component": "Tag", "operator": "add", "value": BIG}]
    ),
    "many rules": lambda: _overridden(
        [workload(args=["a"] * 100_000)], argsOverriders=[_rule(["b"], "remove")] * 10_000
    ),
    "many rules that match nothing": lambda: _overridden(
        [_with_containers(10_000)], argsOverriders=[_rule(["b"]) | {"containerName": "typo"}] * 5000
    ),
    "selector": _selector_in_every_term,
    "empty maps": lambda: application(
        workload(ports=[{}] * 100_000), groups=[f"g{number}" for number in range(50)], name="oversized"
    ),
}
