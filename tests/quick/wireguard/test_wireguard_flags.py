import click
import pytest

from edgeproxy.cli.flags import to_config
from edgeproxy.cli.run import run
from edgeproxy.runtime.config import Rendezvous


def read(*places, more=("--wireguard=all",)):
    arguments = [*more, *(f"--rendezvous={each}" for each in places)]
    return to_config(run.make_context("run", arguments).params).wireguard


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("cloud=192.0.2.1:4795", "192.0.2.1"),
        ("cloud=[2001:DB8:0::1]:4795", "2001:db8::1"),
        (" cloud = VPN.Example.:4795\r", "vpn.example"),
        ("cloud=3com:4795", "3com"),
    ],
)
def test_a_rendezvous_is_read_in_canonical_form(text, host):
    assert read(text).rendezvous == (Rendezvous("cloud", host, 4795),)


def test_neither_order_nor_repetition_matters():
    assert read("b=b.test:1", "a=a.test:1", "b=b.test:1") == read("a=a.test:1", "b=b.test:1")


@pytest.mark.parametrize(
    ("places", "complaint"),
    [
        ([], "needs --rendezvous"),
        (["192.0.2.1:4795"], "is not NODE=HOST:PORT"),
        (["Cloud 1=192.0.2.1:4795"], "not the name of a Node"),
        (["=192.0.2.1:4795"], "not the name of a Node"),
        (["a=192.0.2.1"], "needs a port"),
        (["a=192.0.2.1:65536"], "needs a port"),
        (["a=2001:db8::1:4795"], r"\[2001:db8::1\]:4795"),
        (["a=192.0.2.256:4795"], "does not appear to be an IPv4 or IPv6 address"),
        (["a=0.0.0.0:4795"], "cannot be reached"),
        (["a=[fe80::1%eth0]:4795"], "has a zone"),
        (["a=:4795"], "neither an IP address nor a host name"),
        (["a=x;y:4795"], "neither an IP address nor a host name"),
        ([f"a={'x' * 64}.test:4795"], "neither an IP address nor a host name"),
        (["a=a.test:1", "a=b.test:1"], "gives a two addresses"),
        (["a=a.test:1", "b=a.test:1"], "the same host and port"),
        ([f"{name}={name}.test:1" for name in "abcde"], "at most 4"),
    ],
)
def test_a_bad_rendezvous_is_refused_with_the_cause(places, complaint):
    with pytest.raises(click.UsageError, match=complaint):
        read(*places)


@pytest.mark.parametrize(
    ("more", "complaint"), [([], "needs --wireguard"), (["--wireguard=all", "--no-proxy"], "--no-proxy")]
)
def test_flags_that_cannot_go_together_are_refused(more, complaint):
    with pytest.raises(click.UsageError, match=complaint):
        read("a=a.test:1", more=more)
