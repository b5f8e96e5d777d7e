"""Readers for flag values. Each raises ValueError with what it expected."""

import ipaddress
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import click

from edgeproxy.runtime.config import HostPort, Rendezvous
from edgeproxy.scope.dns_addresses import DNS_PORT
from edgeproxy.scope.tiers import LABEL_KEY, parse_tiers

_DOMAIN = re.compile(r"([a-z0-9_]([-a-z0-9_]{0,61}[a-z0-9])?\.)+")
_NAME = re.compile(
    r"(?=.{1,253}$)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
)  # RFC 1123
_MAX_DOMAIN = 190  # Leaves room for a Service's name within the 253 characters of RFC 1035.


class Value(click.ParamType[Any]):
    def __init__(self, name: str, read: Callable[[str], object]) -> None:
        self.name, self._read = name, read

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._read(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _address(text: str) -> str:
    if "%" in text:
        raise ValueError(f"{text!r} has a zone, which is not supported")
    return str(ipaddress.ip_address(text.strip()))


def _own_address(text: str, use: str = "put on an interface") -> str:
    address = ipaddress.ip_address(_address(text))
    if address.is_unspecified or address.is_multicast:
        raise ValueError(f"{text!r} cannot be {use}")
    return str(address)


def _cidrs(text: str) -> tuple[str, ...]:
    return tuple(str(ipaddress.ip_network(each.strip(), strict=False)) for each in text.split(","))


def _host_port(text: str, default_port: int | None = None) -> HostPort:
    host, port = _split_port(text, default_port)
    return _address(host), port


def _split_port(text: str, default_port: int | None = None, example: int = DNS_PORT) -> tuple[str, int]:
    host, port = text.strip(), str(default_port)
    if bracketed := re.fullmatch(r"\[(.*)\](?::(.*))?", host):
        host, port = bracketed[1], bracketed[2] or port
    elif host.count(":") == 1:
        host, port = host.split(":")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(
            f"{text!r} needs a port from 1 to 65535, as in 192.0.2.1:{example} or [2001:db8::1]:{example}"
        )
    return host, int(port)


def _rendezvous(text: str) -> Rendezvous:
    node, equals, place = (each.strip() for each in text.partition("="))
    if not equals:
        raise ValueError(f"{text!r} is not NODE=HOST:PORT, as in cloud=192.0.2.1:4795")
    if not _NAME.fullmatch(node):
        raise ValueError(f"{node!r} is not the name of a Node")
    host, port = _split_port(place, example=4795)
    name = host.lower().removesuffix(".")
    if ":" in host or name.rpartition(".")[2].isdecimal():  # No top-level domain is a number.
        return Rendezvous(node, _own_address(host, "reached"), port)
    if not _NAME.fullmatch(name) or max(map(len, name.split("."))) > 63:
        raise ValueError(f"{host!r} is neither an IP address nor a host name")
    return Rendezvous(node, name, port)


def _domain(text: str) -> str:
    domain = text.strip().lower().strip(".")
    if len(domain) > _MAX_DOMAIN or not _DOMAIN.fullmatch(domain + "."):
        raise ValueError(f"{text!r} is not a domain name of at most {_MAX_DOMAIN} characters")
    return domain


def _stub_domain(text: str) -> tuple[str, tuple[HostPort, ...]]:
    suffix, equals, servers = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not SUFFIX=ADDR[,ADDR]")
    return _domain(suffix), tuple(_host_port(each, DNS_PORT) for each in servers.split(","))


def _label_key(text: str) -> str:
    if not LABEL_KEY.fullmatch(text):
        raise ValueError(f"{text!r} is not a label key")
    return text


def _link_name(text: str) -> str:
    """By the kernel's rule."""
    if not 0 < len(text.encode(errors="replace")) < 16 or any(
        each in "/:" or each.isspace() for each in text
    ):
        raise ValueError(f"{text!r} is not the name of a link, such as eth1")
    return text


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{text!r} is not a URL such as https://192.0.2.1:6443")
    return text.rstrip("/")


OWN_ADDRESS = Value("addr", _own_address)
CIDRS = Value("cidr[,cidr]", _cidrs)
DOMAIN = Value("domain", _domain)
LABEL = Value("key", _label_key)
LINK = Value("name", _link_name)
LISTEN = Value("addr:port", _host_port)
RENDEZVOUS = Value("node=host:port", _rendezvous)
SCOPE = Value("tiers", parse_tiers)
STUB_DOMAIN = Value("suffix=addr[,addr]", _stub_domain)
UPSTREAM = Value("addr[:port]", lambda text: _host_port(text, DNS_PORT))
URL = Value("url", _url)
