"""What one target changes in its copy of a workload."""

from collections.abc import Iterator, Sequence
from typing import Any

from edgeproxy.hub.plan.objects import FieldError, Object, dig
from edgeproxy.hub.plan.spec import EnvOverrider, ImageOverrider, Named, Overriders, WordsOverrider, read


def override(workload: Object, overriders: Overriders) -> None:
    """Edits the workload in place. A rule for a container that it lacks is meant for another workload."""
    if overriders.replicas is not None:
        workload["spec"]["replicas"] = overriders.replicas
    for image in overriders.image_overriders:
        for container in _image_holders(workload, image):
            container["image"] = override_image(container["image"], image)
    for env in overriders.env_overriders:
        for container in _containers(workload, env.container_name):
            container["env"] = _override_env(container.get("env", []), env)
    for key, rules in (("command", overriders.command_overriders), ("args", overriders.args_overriders)):
        for words in rules:
            for container in _containers(workload, words.container_name):
                container[key] = _override_words(container.get(key, []), words)
    for rule in overriders.resources_overriders:
        for container in _containers(workload, rule.container_name):
            for key, amounts in (("requests", rule.value.requests), ("limits", rule.value.limits)):
                if amounts:
                    container.setdefault("resources", {}).setdefault(key, {}).update(amounts)


def check(overriders: Overriders, field: str) -> None:
    if (overriders.replicas or 0) < 0:
        raise FieldError(f"{field}.replicas", "it cannot be negative")
    for index, image in enumerate(overriders.image_overriders):
        at = f"{field}.imageOverriders[{index}]"
        if image.operator != "remove" and not image.value:
            raise FieldError(f"{at}.value", f"{image.operator} needs a value")
        if (image.component, image.operator) == ("Repository", "remove"):
            raise FieldError(f"{at}.operator", "an image cannot do without its repository")
    for index, env in enumerate(overriders.env_overriders):
        read(env.value, tuple[Named, ...], f"{field}.envOverriders[{index}].value")


def unmatched(overriders: Overriders, workloads: Sequence[Object], field: str) -> Iterator[FieldError]:
    """The rules that touch none of the workloads, which is most likely a typo."""
    for index, image in enumerate(overriders.image_overriders):
        if image.predicate and not any(_image_holders(each, image) for each in workloads):
            cause = f"no workload has an image at {image.predicate.path[:200]!r}"
            yield FieldError(f"{field}.imageOverriders[{index}].predicate.path", cause)
    for key in ("env", "command", "args", "resources"):
        for index, rule in enumerate(getattr(overriders, f"{key}_overriders")):
            if not any(_containers(each, rule.container_name) for each in workloads):
                cause = f"no workload has a container {rule.container_name[:80]!r}"
                yield FieldError(f"{field}.{key}Overriders[{index}].containerName", cause)


def override_image(image: str, rule: ImageOverrider) -> str:
    """An image is [registry/]repository[:tag][@digest]. The component Tag is all after the repository."""
    name, at, checksum = image.partition("@")
    registry, slash, rest = name.partition("/")
    if not (slash and ("." in registry or ":" in registry or registry == "localhost")):
        registry, rest = "", name
    repository, _, tag = rest.partition(":")
    parts = {"Registry": registry, "Repository": repository, "Tag": tag + at + checksum}
    kept = parts[rule.component] if rule.operator == "add" else ""
    parts[rule.component] = kept + ("" if rule.operator == "remove" else rule.value)
    registry, repository, version = parts.values()
    if version and not version.startswith("@"):
        version = ("@" if ":" in version and "@" not in version else ":") + version
    return (f"{registry}/" if registry else "") + repository + version


def _containers(workload: Object, name: str) -> list[Object]:
    pod = workload["spec"]["template"]["spec"]
    return [each for each in (*pod.get("initContainers", ()), *pod["containers"]) if each["name"] == name]


def _image_holders(workload: Object, rule: ImageOverrider) -> list[Object]:
    found = workload["spec"]["template"]["spec"]["containers"]
    if rule.predicate:
        *steps, last = rule.predicate.path.strip("/").split("/")
        holder: Any = workload
        for step in steps:
            if isinstance(holder, list):
                holder = {str(index): each for index, each in enumerate(holder)}
            holder = dig(holder, step)
        found = [holder] if last == "image" else []
    return [each for each in found if isinstance(dig(each, "image"), str)]


def _override_env(env: list[Object], rule: EnvOverrider) -> list[Object]:
    given = {each["name"]: each for each in rule.value}
    if rule.operator == "remove":
        return [each for each in env if each["name"] not in given]
    # Order matters, since a value may refer to earlier variables.
    return list(({each["name"]: each for each in env} | given).values())


def _override_words(words: list[str], rule: WordsOverrider) -> list[str]:
    if rule.operator == "add":
        return [*words, *rule.value]
    unwanted = set(rule.value)
    return [word for word in words if word not in unwanted]
