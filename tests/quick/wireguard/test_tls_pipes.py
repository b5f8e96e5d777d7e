"""The real client and server on loopback. An echo that answers only nodes takes WireGuard's place."""

import asyncio
import os
import socket
import ssl
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import pytest
import uvloop

from edgeproxy.lab.pace import scaled
from edgeproxy.runtime.config import Config, Rendezvous
from edgeproxy.runtime.context import State
from edgeproxy.site.wireguard.tls import frames
from edgeproxy.site.wireguard.tls.client import Timings, TlsClient
from edgeproxy.site.wireguard.tls.server import UNAVAILABLE, Limits, TlsServer

KEY = "the rendezvous's public key"
FROM_NODE, FROM_STRANGER = b"\4\0\0\0node".ljust(32), b"\4\0\0\0stranger".ljust(32)
COOKIE = b"\3\0\0\0".ljust(64)
SMALL = {"silent": 8, "on_trial": 4, "nodes": 3, "retry_seconds": 0.02}


async def until(condition):
    async with asyncio.timeout(scaled(10)):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Socket:
    """WireGuard's, at either end."""

    def __init__(self, answers):
        self.heard, self.senders, self.answers, self.port = [], [], answers, 0
        self.open()

    def open(self):
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind(("127.0.0.1", self.port))
        self.port = self.socket.getsockname()[1]
        asyncio.get_running_loop().add_reader(self.socket, self.read)

    def read(self):
        message, sender = self.socket.recvfrom(9000)
        self.heard.append(message)
        self.senders.append(sender)
        if self.answers:
            self.socket.sendto(message if b"node" in message else COOKIE, sender)

    def close(self):
        asyncio.get_running_loop().remove_reader(self.socket)
        self.socket.close()


class Bench:
    def __init__(self, stack, limits):
        self.stack, self.tasks, self.context = stack, [], State(Config("cloud"))
        stack.callback(self.context.sockets.close)
        self.wireguard = self.socket(answers=True)
        self.holder = stack.enter_context(socket.socket(socket.AF_INET6))  # It keeps the port from others.
        self.holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.holder.bind(("::", 0))
        self.port = self.holder.getsockname()[1]
        self.server = TlsServer(self.context, self.port, self.wireguard.port, KEY, Limits(**SMALL | limits))

    def socket(self, answers):
        made = Socket(answers)
        self.stack.callback(made.close)
        return made

    def start(self, part):
        self.tasks.append(asyncio.create_task(part.run()))
        return self.tasks[-1]

    async def serve(self):
        task = self.start(self.server)
        await until(lambda: self.server.status().listening)
        return task

    def node(self, key=KEY, address="127.0.0.1", dial=10):
        node = self.socket(answers=False)
        place, timings = Rendezvous("cloud", "vpn.example", self.port), Timings(dial=dial, pause=0.01)
        node.client = TlsClient(place, node.port, lambda: (address, key), timings)
        node.send = lambda message=FROM_NODE: node.socket.sendto(message, node.client.endpoint)
        self.start(node.client)
        return node

    async def served(self, node, message=FROM_NODE):
        node.heard.clear()
        node.send(message)
        await until(lambda: message in node.heard)

    def connect(self, source="127.0.0.2"):
        made = socket.create_connection(("127.0.0.1", self.port), scaled(10), (source, 0))
        return self.stack.enter_context(made)

    async def insider(self, source="127.0.0.2"):
        """A stranger who has seen a node's first packet."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols([frames.protocol_name(KEY)])
        return self.stack.enter_context(await asyncio.to_thread(context.wrap_socket, self.connect(source)))


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


@asynccontextmanager
async def bench(**limits):
    """It also checks that no callback failed, and that no descriptor is left."""
    failures, before = [], descriptors()
    asyncio.get_running_loop().set_exception_handler(lambda _, failure: failures.append(failure))
    with ExitStack() as stack:
        made = Bench(stack, limits)
        try:
            yield made
        finally:
            for task in made.tasks:
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
    assert not failures and descriptors() <= before


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
async def test_the_first_datagram_dials_and_every_size_arrives_whole(address):
    async with bench() as b:
        await b.serve()
        node, other = b.node(address=address), b.node()
        for size in (32, 1452, frames.MAX_MESSAGE):
            node.send(b"not WireGuard's")
            await b.served(node, FROM_NODE + os.urandom(size - 32))
        assert (len(b.wireguard.heard), b.server.status().nodes, other.client.connected) == (3, 1, False)
        await b.served(other)
        assert len({host for host, _ in b.wireguard.senders}) == 2


async def test_a_client_comes_back_after_a_restart_and_after_hanging_up():
    async with bench() as b:
        serving, node, lost = await b.serve(), b.node(), []
        node.client.on_lost.append(lambda: lost.append(1))
        await b.served(node)
        serving.cancel()
        await until(lambda: len(lost) == 1)
        await b.serve()
        await b.served(node)
        node.client.hang_up()
        await until(lambda: len(lost) == 2)
        await b.served(node)


def test_a_pipe_outlasts_a_datagram_that_is_refused_while_wireguard_restarts():
    async def scenario():
        async with bench() as b:
            await b.serve()
            node, other = b.node(), b.node()
            await b.served(node)
            node.send()
            node.close()
            for _ in range(3):  # Time for the answer to come back, and be refused.
                await b.served(other)
            node.open()
            await b.served(node)

    uvloop.new_event_loop().close()  # libuv keeps a few descriptors from its first loop on.
    uvloop.run(scenario())


async def test_a_client_says_why_it_has_no_connection():
    async def fault_of(node):
        node.send(FROM_STRANGER)
        await until(lambda: node.client.fault)
        return node.client.fault

    async with bench(trial_seconds=scaled(0.3)) as b:
        assert await fault_of(b.node()) == f"TCP port {b.port} of 127.0.0.1 refuses connections"
        b.context.sockets.listen(socket.SOCK_STREAM, "::", b.port).close()
        assert "does not answer TLS" in await fault_of(b.node(dial=scaled(0.2)))
        await b.serve()
        assert "a new key" in await fault_of(b.node(key="an old one"))
        b.wireguard.answers = False
        assert "WireGuard there does not answer" in await fault_of(b.node())


async def test_a_taken_port_is_reported_until_it_is_free():
    async with bench() as b:
        b.holder.listen()
        b.start(b.server)
        await until(lambda: [each.reason for each in b.context.problems] == [UNAVAILABLE])
        b.holder.close()
        await until(lambda: b.server.status().listening)
        assert not len(b.context.problems)


async def test_strangers_are_bounded_and_displace_no_node():
    async with bench() as b:
        await b.serve()
        old, new = b.node(), b.node()
        await b.served(old)
        for number in range(40):
            b.connect(f"127.0.1.{number}")
        for number in range(12):
            (await b.insider(f"127.0.2.{number}")).sendall(frames.pack(FROM_STRANGER))
            assert b.server.status().strangers <= 8 + 4
        await until(lambda: FROM_STRANGER in b.wireguard.heard)  # The cookies that they get prove nothing.
        await b.served(new)
        await b.served(old)
        assert b.server.status().nodes == 2 and b.server.status().turned_away >= 40
        assert (
            len(
                {
                    each
                    for each, m in zip(b.wireguard.senders, b.wireguard.heard, strict=True)
                    if m == FROM_NODE
                }
            )
            == 2
        )


async def test_without_the_key_a_stranger_gets_no_byte():
    async with bench(silent_seconds=scaled(0.2)) as b:
        await b.serve()
        for greeting in (b"GET / HTTP/1.1\r\n\r\n", b"\x16\3\1\2\0" + bytes(512), b""):
            stranger = b.connect()
            stranger.sendall(greeting)
            with suppress(ConnectionResetError):
                assert await asyncio.to_thread(stranger.recv, 1) == b""
        assert b.server.status().turned_away == 3


@pytest.mark.parametrize("stream", [b"\xff\xff", b"\0\0", frames.pack(b"\1\0\0\0".ljust(147))])
async def test_a_bad_frame_ends_the_connection(stream):
    async with bench() as b:
        await b.serve()
        (await b.insider()).sendall(stream)
        await until(lambda: b.server.status().turned_away)
        assert not b.wireguard.heard


async def test_a_stranger_gets_few_messages_through_to_wireguard():
    async with bench(trial_seconds=scaled(0.5)) as b:
        await b.serve()
        (await b.insider()).sendall(frames.pack(FROM_STRANGER) * 900)  # Two of TLS's records.
        await until(lambda: b.server.status().turned_away)
        assert 0 < len(b.wireguard.heard) <= 16


async def test_a_node_stays_only_while_wireguard_sends_to_it():
    async with bench(idle_seconds=scaled(0.4)) as b:
        await b.serve()
        busy, idle = b.node(), b.node()
        await b.served(busy)
        await b.served(idle)
        while idle.client.connected:
            await b.served(busy)
        assert b.server.status().nodes == 1 and len(set(b.wireguard.senders)) == 2


async def test_a_node_that_does_not_read_loses_datagrams_and_never_part_of_one():
    async with bench() as b:
        await b.serve()
        slow = await b.insider()
        slow.sendall(frames.pack(FROM_NODE))
        await until(lambda: b.server.status().nodes)
        large, last = FROM_NODE.ljust(1400), FROM_NODE + b"last"
        for _ in range(3000):
            b.wireguard.socket.sendto(large, b.wireguard.senders[0])
            await asyncio.sleep(0)
        splitter, got = frames.Splitter(), []
        while last not in got:
            b.wireguard.socket.sendto(last, b.wireguard.senders[0])
            got += splitter.feed(await asyncio.to_thread(slow.recv, 65536))
        assert set(got) == {FROM_NODE, large, last} and got.count(large) < 1000
