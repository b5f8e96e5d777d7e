"""Real Traefik in lab pods, started as a kubelet would start the example's, and what it routes to."""

import asyncio
import base64
import itertools
import shutil
import socket
import ssl
import threading
from contextlib import contextmanager

import aiohttp
from aiohttp import web

from edgeproxy.lab.pace import scaled

BACKEND_PORT = 8081
RESOLV_CONF = """nameserver 169.254.96.16
search default.svc.cluster.local svc.cluster.local cluster.local
options ndots:5
"""

_IN_A_POD = """
    mount --bind "$0/resolv.conf" /etc/resolv.conf
    mkdir -p "$1"; mount -o bind,ro "$0/volume" "$1"; shift; exec traefik "$@"
"""


class Traefik:
    def __init__(self, api, folder):
        self.api, self.folder, self._versions = api, folder, itertools.count()
        self.spec = api.find("/apis/apps/v1/namespaces/default/daemonsets/front-door")["spec"]["template"][
            "spec"
        ]
        (self.container,) = self.spec["containers"]
        self.ports = [
            {"name": each["name"], "port": each["containerPort"]} for each in self.container["ports"]
        ]
        (folder / "resolv.conf").write_text(RESOLV_CONF)
        self.project()

    def project(self):
        """As a kubelet writes the volume: a new folder, a link swapped to it, and the old one removed."""
        volume, files = self.folder / "volume", {}
        for source in self.spec["volumes"][0]["projected"]["sources"]:
            ((kind, reference),) = source.items()
            data = self.api.find(f"/api/v1/namespaces/default/{kind.lower()}s/{reference['name']}")["data"]
            files |= {
                name: base64.b64decode(text).decode() if kind == "secret" else text
                for name, text in data.items()
            }
        old = list(volume.glob("..20*"))
        (new := volume / f"..2026_{next(self._versions)}").mkdir(parents=True)
        for name, text in files.items():
            (new / name).write_text(text)
        (volume / "..data_tmp").symlink_to(new.name)
        (volume / "..data_tmp").rename(volume / "..data")
        for name in files:
            if not (volume / name).is_symlink():
                (volume / name).symlink_to(f"..data/{name}")
        for each in old:
            shutil.rmtree(each)

    def start(self, pod, *arguments):
        mount = self.container["volumeMounts"][0]["mountPath"]
        command = ("unshare", "--mount", "sh", "-ec", _IN_A_POD, self.folder, mount)
        return pod.start("traefik", *command, *(arguments or self.container["args"]))


@contextmanager
def backends():
    """Gives a function that makes a pod answer HTTP with its name and the client, and echo over WebSocket."""
    loop, runners = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)

    async def start(name, listener):
        async def respond(request):
            echo = web.WebSocketResponse()
            if not echo.can_prepare(request):
                return web.Response(text=name, headers={"Client": request.headers.get("X-Forwarded-For", "")})
            await echo.prepare(request)
            async for message in echo:
                await echo.send_str(f"{name} {message.data}")
            return echo

        runners.append(web.ServerRunner(web.Server(respond), shutdown_timeout=0.1))
        await runners[-1].setup()
        await web.SockSite(runners[-1], listener).start()

    def serve(pod):
        listener = pod.socket(socket.AF_INET, socket.SOCK_STREAM)
        listener.bind((pod.ip4, BACKEND_PORT))
        asyncio.run_coroutine_threadsafe(start(pod.name, listener), loop).result()
        return pod

    thread.start()
    try:
        yield serve
    finally:
        for runner in runners:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Browser:
    """With `trusted`, a certificate's file, it speaks TLS."""

    def __init__(self, host, address, trusted=None):
        self.host, self.base = host, f"{'https' if trusted else 'http'}://{address}"
        self.tls = ssl.create_default_context(cafile=trusted) if trusted else None

    def answers(self, url, times=30):
        """Who answers over one connection, or else the status, or the error's name."""

        async def get(session, address, settings):
            found = set()
            for _ in range(times):
                async with session.get(address, **settings) as response:
                    found.add(await response.text() if response.status == 200 else response.status)
                    self.seen_as = response.headers.get("Client")
            return found

        return self._run(url, get)

    def chat(self, url, text):
        async def talk(session, address, settings):
            async with session.ws_connect(address, **settings) as connection:
                await connection.send_str(text)
                return await connection.receive_str()

        return self._run(url, talk)

    def _run(self, url, action):
        name, slash, path = url.partition("/")
        settings = {"headers": {"Host": name}} | (
            {"ssl": self.tls, "server_hostname": name} if self.tls else {}
        )

        async def run():
            async with aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(scaled(3), sock_connect=0.5)
            ) as session:
                return await action(session, self.base + slash + path, settings)

        with self.host.entered():
            try:
                return asyncio.run(run())
            except (aiohttp.ClientError, TimeoutError) as error:
                return {type(error).__name__}
