"""Why a node's key is not believed, and what to do about it. No I/O."""

from msgspec import Struct

from edgeproxy.cluster import names

KEY_CHANGED = "WireGuardKeyChanged"
KEY_MISSING = "WireGuardKeyMissing"
KEY_NOT_LOOKED_UP = "WireGuardKeyNotLookedUp"  # Every new peer begins so, and it is never a Problem.
KEY_UNPUBLISHED = "WireGuardKeyUnpublished"
KEY_UNUSABLE = "WireGuardKeyUnusable"

_SEE_THE_NODE = "run `edgeproxy doctor` on that node"


class KeyFault(Struct, frozen=True):
    reason: str  # One CamelCase word, as in a Problem.
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


def changed(name: str, key: str) -> KeyFault:
    return KeyFault(
        KEY_CHANGED,
        f"the key of Node {name} has changed to {key}, which is not believed",
        "if `edgeproxy wireguard key` on that node prints the same key, run"
        f" `kubectl annotate --overwrite node {name} {names.WIREGUARD_ACCEPTED}={key}`",
    )


def missing(name: str) -> KeyFault:
    cause = f"Node {name} has published no WireGuard key, or does not exist"
    return KeyFault(KEY_MISSING, cause, f"see that its agent has --wireguard, and {_SEE_THE_NODE}")


def not_looked_up(name: str) -> KeyFault:
    cause = f"the key of Node {name} has not been read from the cluster yet"
    return KeyFault(KEY_NOT_LOOKED_UP, cause, "a new peer needs the API server once")


def unreadable(name: str, flaw: str) -> KeyFault:
    return KeyFault(KEY_UNUSABLE, f"the annotation {names.WIREGUARD} of Node {name} {flaw}", _SEE_THE_NODE)


def shared(name: str, holder: str) -> KeyFault:
    return KeyFault(
        KEY_UNUSABLE,
        f"Node {name} shows the same key as Node {holder}",
        "delete the key file of the node that has the copy, restart its agent, and accept its new key",
    )


def contested(name: str, holder: str) -> KeyFault:
    cause = f"Node {name} has the same WireGuard number as Node {holder}"
    return KeyFault(KEY_UNUSABLE, cause, "the one whose name sorts last takes another once it is online")


def no_private_key(cause: str) -> KeyFault:
    return KeyFault(KEY_UNUSABLE, f"this node has no private key: {cause}", "no peer is reached until it has")


def unpublished(name: str, annotation: str, refusal: str) -> KeyFault:
    number = annotation.partition(" ")[0]
    return KeyFault(
        KEY_UNPUBLISHED,
        f"this node's key cannot be written to Node {name}: {refusal}",
        "install the chart with wireguard.mode on Kubernetes 1.30 or later, or give the Node the annotation"
        f" {names.WIREGUARD}='{annotation}' and the label {names.WIREGUARD_NUMBER}={number} yourself",
    )
