"""Whatever arrives from the network or the disk."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproxy.site import ip, memory
from edgeproxy.site.gateway.lan import read_answer
from edgeproxy.site.ip import MEMBER_PORT, Sender
from edgeproxy.site.members import Identity, Member
from edgeproxy.site.memory import DeadPort, Memory
from edgeproxy.site.peers import messages
from edgeproxy.site.peers.messages import Kind, Message
from edgeproxy.site.probes import Outcome
from edgeproxy.site.probing import packets

A, B, C, STRANGER = (
    Member(Identity(name, number), f"10.0.0.{number}") for number, name in enumerate("abcd", 1)
)
GROUP = {member.identity.number: member for member in (A, B, C)}
ASK = Message(Kind.ASK, A, C, B)


@pytest.mark.parametrize(
    ("datagram", "sender", "receiver", "accepted"),
    [
        (ASK.encode(), A, C, True),
        (ASK.encode(), C, B, True),
        (ASK._replace(kind=Kind.OFFER).encode(), B, C, True),
        (ASK._replace(kind=Kind.OFFER).encode(), C, A, True),
        (ASK.encode(), A, B, False),  # It skips the relay, and so proves nothing.
        (ASK.encode(), B, C, False),
        (ASK.encode(), C, A, False),
        (ASK.encode(), STRANGER, C, False),
        (ASK._replace(target=STRANGER).encode(), A, C, False),
        (ASK._replace(target=A).encode(), A, C, False),
        (ASK._replace(kind=9).encode(), A, C, False),
        (ASK.encode() + b"\0", A, C, False),
        (ASK.encode()[:-1], A, C, False),
        (b"X" + ASK.encode()[1:], A, C, False),
    ],
)
def test_a_message_is_taken_only_from_the_member_before(datagram, sender, receiver, accepted):
    assert (
        bool(messages.decode(datagram, Sender(sender.address, MEMBER_PORT, 64), receiver, GROUP)) == accepted
    )


@pytest.mark.parametrize(
    ("port", "ttl", "on_link"),
    [(MEMBER_PORT, 255, True), (1234, 255, True), (MEMBER_PORT, 254, False), (1234, 254, None)],
)
def test_only_the_highest_ttl_shows_that_no_pod_sent_it(port, ttl, on_link):
    message = messages.decode(ASK.encode(), Sender(A.address, port, ttl), C, GROUP)
    assert (message and message.on_link) == on_link


@pytest.mark.parametrize(
    ("code", "sender", "tag", "refused"),
    [
        (1, "10.0.0.1", 7, True),
        (1, "10.0.0.2", 7, False),
        (13, "10.0.0.1", 7, False),
        (1, "10.0.0.1", 8, False),
    ],
)
def test_only_a_failed_neighbour_lookup_for_our_probe_is_a_refusal(code, sender, tag, refused):
    header = b"\x45" + bytes(15) + ip.packed("10.0.0.2")
    error = header + bytes((3, code)) + bytes(6) + header + packets.echo(4, tag, 42)
    assert packets.read_icmp(4, error, sender, 7) == (
        (Outcome.NO_NEIGHBOUR, 42, "10.0.0.2") if refused else None
    )


@given(
    st.sampled_from([4, 6]),
    st.sampled_from([b"", b"\1\3", b"\x40", b"\x45" + bytes(19) + b"\3\1"]),
    st.binary(max_size=90),
)
def test_noise_is_no_answer(family, start, rest):
    packet = start + rest
    assert packets.read_icmp(family, packet, "10.0.0.1", 0xA55A) is None
    assert packets.read_segment(family, packet, "10.0.0.1", 0xA55A) is None
    assert read_answer(family, packet) is None
    assert messages.decode(packet, Sender(A.address, MEMBER_PORT, 64), C, GROUP) is None


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff",
        b'{"node": "other", "hops": {"a": 1}}',
        b'{"node": "here", "hops": {"a": 1, "b": 1}}',
        b'{"node": "here", "hops": {"a": 4096}}',
        b'{"node": "here", "peers": []}',
        b'{"node": "here", "x": ' + b"[" * 100_000,
    ],
    ids=lambda content: repr(content[:45]),
)
def test_a_memory_that_cannot_be_trusted_is_passed_over(tmp_path, content):
    sound = Memory("here", {"a": 1}, dead_ports=frozenset({DeadPort("a", "10.1.0.1", 80, True)}))
    memory.save(tmp_path, sound)
    assert memory.load(tmp_path, "here") == sound
    (tmp_path / memory.FILE_NAME).write_bytes(content)
    assert memory.load(tmp_path, "here") == Memory("here")
