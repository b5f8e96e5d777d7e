"""rtnetlink(7) messages by name, through pyroute2's message classes.

It serves the tunnel, gateway addresses and NodePorts on 127.0.0.1. What every node needs is packed by hand,
in `links` and `tc`, so that other nodes never load pyroute2. docs/architecture.md has the figures.
"""

import importlib
import importlib.util
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

from edgeproxy.host.netlink import ADDRESS, HEADER, LINK, NEIGHBOUR, ROUTE, RULE

if TYPE_CHECKING:
    from pyroute2.netlink import nlmsg

_CLASSES = {LINK: "ifinfmsg", ADDRESS: "ifaddrmsg", ROUTE: "rtmsg", NEIGHBOUR: "ndmsg", RULE: "fibmsg"}


def encode(kind: int, **values: object) -> bytes:
    """The body of a message. Values that are None are left out.

    A keyword is an attribute without its prefix, such as `oif` for RTA_OIF, or else a field of the header.
    Nested attributes are dicts, keyed by their names in the kernel's headers.
    """
    message = _message_class(kind)()
    for name, value in values.items():
        if value is None:
            continue
        # NDA_IFINDEX is not a neighbour's link, which is in the header.
        if message.valid_nla(attribute := message.name2nla(name)) and attribute != "NDA_IFINDEX":
            message["attrs"].append((attribute, _nested(value)))
        elif name in dict(message.fields):
            message[name] = value
        else:  # pyroute2 would leave it out without a word.
            raise TypeError(f"{_CLASSES[kind]} has no {name}")
    message.encode()
    return bytes(message.data[HEADER.size :])


def decode(kind: int, body: bytes) -> "nlmsg":
    """A message whose `get` takes a name as `encode` does, or a tuple of names for a nested attribute."""
    message = _message_class(kind)(HEADER.pack(HEADER.size + len(body), kind, 0, 0, 0) + body)
    message.decode()
    return message


def _nested(value: object) -> object:
    """pyroute2 takes attributes as a list of pairs, and the lower-case fields of a struct as a dict."""
    if isinstance(value, dict) and all(map(str.isupper, value)):
        return {"attrs": [(name, _nested(each)) for name, each in value.items()]}
    return value


@cache
def _message_class(kind: int) -> Any:
    # The package's __init__ imports the whole library. An empty package in its place spares us that.
    spec = importlib.util.find_spec("pyroute2")
    if spec is None:
        raise ModuleNotFoundError(name="pyroute2")
    sys.modules.setdefault("pyroute2", importlib.util.module_from_spec(spec))
    return getattr(importlib.import_module(f"pyroute2.netlink.rtnl.{_CLASSES[kind]}"), _CLASSES[kind])
