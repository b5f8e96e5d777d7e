"""A thin, distant or lossy link between one site and the cloud."""

import heapq
import itertools
import random
import select
import socket
import threading
import time
from contextlib import suppress
from ipaddress import ip_network

from edgeproxy.lab.network import CLOUD_ADDRESS

_IPV4, _SOL_PACKET, _PACKET_VNET_HDR = 0x0800, 263, 15
_IP_AT = 10 + 14  # A frame follows a virtio_net_hdr, which says that its checksum is yet to be filled in.
_CLOUD = socket.inet_aton(CLOUD_ADDRESS)


class SlowUplink:
    """Until it is closed, packets between the site's LAN and the cloud queue for a link of `kbit` each way.

    `delay` is added to each round trip, `queue_bytes` is the modem's buffer, and `loss` is the share of
    packets lost each way. All four may be changed at any time. `received` counts IP bytes towards the site.

    Not every kernel has netem. So the router sends these packets out of a veth, and a thread at its other
    end sends each back in when it is due.
    """

    def __init__(self, site, kbit, delay=0.0, queue_bytes=32_000, loss=0.0):
        self.kbit, self.delay, self.queue_bytes, self.loss = kbit, delay, queue_bytes, loss
        self.received = 0
        self._router, self._link = site.lab.router, f"slow-{site.bridge}"
        table, far_end = 100 + site.lab.sites.index(site), f"far-{site.bridge}"
        self._rules = (
            f"iif {site.bridge} to {CLOUD_ADDRESS} lookup {table}",
            f"iif cloud to {ip_network(site.prefixes[0] + '0/24')} lookup {table}",
        )
        self._router.ip(
            f"link add {self._link} arp off gso_max_segs 1 up type veth peer name {far_end}",
            f"link set {far_end} up",
            f"route add default dev {self._link} table {table}",
        )
        self._router.sysctl({f"net.ipv4.conf.{name}.rp_filter": 0 for name in ("all", self._link)})
        self._socket = self._router.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self._socket.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        self._socket.bind((far_end, _IPV4))
        self._closing = False
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()
        self._router.ip(*(f"rule add {rule}" for rule in self._rules))

    def close(self):
        self._router.ip(*(f"rule delete {rule}" for rule in self._rules))
        self._closing = True
        self._thread.join()
        self._socket.close()
        self._router.ip(f"link delete {self._link}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _carry(self):
        flying, order, draw = [], itertools.count(), random.Random(0)
        free_at = {True: 0.0, False: 0.0}  # When each direction will have sent all that it has queued.
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while not self._closing:
            while flying and flying[0][0] <= time.monotonic():
                with suppress(OSError):
                    self._socket.send(heapq.heappop(flying)[2])
            pause = min(0.2, flying[0][0] - time.monotonic()) if flying else 0.2
            if not poller.poll(max(0, pause) * 1000):
                continue
            frame, now = self._socket.recv(1 << 16), time.monotonic()
            size, rate = len(frame) - _IP_AT, self.kbit * 125
            inbound = frame[_IP_AT + 12 : _IP_AT + 16] == _CLOUD
            if (free_at[inbound] - now) * rate < self.queue_bytes:
                free_at[inbound] = max(now, free_at[inbound]) + size / rate
                self.received += size * inbound
                if draw.random() >= self.loss:
                    heapq.heappush(flying, (free_at[inbound] + self.delay / 2, next(order), frame))
