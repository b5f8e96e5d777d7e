"""What an EdgeApplication would render, worked out without rendering it.

A small spec can ask for very much: each target copies every workload, each overrider's value is copied into
every container that it names, and a label target's selector into every term of a node affinity.
"""

from collections import Counter
from collections.abc import Sequence

import msgspec

from edgeproxy.hub.plan.objects import FieldError, Object, dig
from edgeproxy.hub.plan.spec import EnvOverrider, ResourcesOverrider, WordsOverrider
from edgeproxy.hub.plan.targets import Target
from edgeproxy.sources.limits import values_in

MAX_OBJECTS = 2500  # The status lists them all, and with the spec must fit etcd's 1.5 MiB.
MAX_MEBIBYTES = 16  # Of the copies of its workloads, as JSON.
MAX_VALUES = 1_000_000  # In those copies. Each takes about a hundred bytes of the hub's memory.
MAX_STEPS = 20_000_000  # Each overrider may walk over all of its target's copies. This takes a second or two.

_REQUIRED = (
    "affinity",
    "nodeAffinity",
    "requiredDuringSchedulingIgnoredDuringExecution",
    "nodeSelectorTerms",
)
_BYTES_PER_STEP = 200  # Copying that much text takes as long as visiting one value.


def check(shared: int, workloads: Sequence[Object], targets: Sequence[Target]) -> None:
    """Raises FieldError if it is too much. The time that this takes follows the size of the spec."""
    if shared + len(workloads) * len(targets) > MAX_OBJECTS:
        raise FieldError("spec", f"it asks for more than {MAX_OBJECTS} objects: split the application")
    pods = [each["spec"]["template"]["spec"] for each in workloads]
    named = Counter(
        each["name"] for pod in pods for each in (*pod["containers"], *pod.get("initContainers", ()))
    )
    terms = sum(len(dig(pod, *_REQUIRED) or ()) or 1 for pod in pods)
    templates, containers = _measure(workloads, 1), named.total()
    size = values = steps = 0
    for target in targets if workloads else ():
        given = target.overriders
        rules: tuple[EnvOverrider | WordsOverrider | ResourcesOverrider, ...] = (
            *given.env_overriders,
            *given.command_overriders,
            *given.args_overriders,
            *given.resources_overriders,
        )
        parts = [
            templates,
            *(_measure(rule.value, named[rule.container_name]) for rule in rules),
            *(
                _measure(rule.value, len(pods) if rule.predicate else containers)
                for rule in given.image_overriders
            ),
            _measure(
                target.selector.requirements() if target.selector else [], terms * bool(target.selector)
            ),
        ]
        own_size, own_values = map(sum, zip(*parts, strict=True))
        paths = sum(rule.predicate.path.count("/") for rule in given.image_overriders if rule.predicate)
        size, values = size + own_size, values + own_values
        steps += (len(rules) + len(given.image_overriders)) * (own_values + own_size // _BYTES_PER_STEP)
        steps += paths * len(pods)
        if size > MAX_MEBIBYTES << 20 or values > MAX_VALUES:
            most = f"{MAX_MEBIBYTES} MiB or {MAX_VALUES:,} values"
            cause = (
                f"with this target's copies, the workloads come to more than {most}: split the application"
            )
            raise FieldError(target.field, cause)
        if steps > MAX_STEPS:
            cause = "too many for workloads of this size: merge them, or split the application"
            raise FieldError(f"{target.field}.overriders", cause)


def _measure(value: object, copies: int) -> tuple[int, int]:
    """The bytes and the values of that many copies."""
    json = msgspec.json.encode(value)
    return len(json) * copies, values_in(json) * copies
