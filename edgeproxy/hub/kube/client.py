"""The one adapter over kubernetes_asyncio. Objects stay plain JSON: its models cost twenty times the CPU."""

import asyncio
import os
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec
from aiohttp.http_exceptions import LineTooLong
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject

from edgeproxy import __version__
from edgeproxy.hub.kube.decoding import decode
from edgeproxy.hub.plan.objects import EDGE_APPLICATION, NODE_GROUP, Kind, Object, dig
from edgeproxy.runtime.errors import FatalError

REQUEST_SECONDS = 30
PAGE = 500
_WATCH_GRACE_SECONDS = 15  # The server ends a watch itself, but not over a dead link.
# Of `kubectl exec`. From 1.30 the API server speaks the first itself; before, it passes the second on.
_EXEC_PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_STDOUT, _STDERR, _OUTCOME = b"\1", b"\2", b"\3"  # A message's first byte.

_T = TypeVar("_T")


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status  # 0: there was no answer.


class Executed(NamedTuple):
    stdout: bytes
    stderr: bytes
    failure: str  # Empty if the command's exit status was 0.


class Client:
    def __init__(self, kubeconfig: Path | None, configuration: Configuration) -> None:
        self._kubeconfig, self._configuration = kubeconfig, configuration
        # The callers bound their requests. A limit here would make the Lease queue behind them.
        self._rest: Any = RESTClientObject(configuration, maxsize=0)

    async def request(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        """PATCH is a JSON merge patch."""
        with self._translated():
            async with await self._open(method, path, body, query, REQUEST_SECONDS) as response:
                return decode(await response.read())

    async def find(self, path: str) -> Object | None:
        try:
            return await self.request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(self, kind: Kind, selector: str = "", namespace: str = "") -> AsyncIterator[Object]:
        query = {"labelSelector": selector, "limit": str(PAGE), "continue": ""}
        while True:
            page = await self.request("GET", kind.path(namespace), None, **query)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def list_all(self, kind: Kind) -> list[Object]:
        return [item async for page in self.pages(kind) for item in page["items"] or ()]

    async def watch(
        self, kind: Kind, selector: str, version: str, seconds: int
    ) -> AsyncIterator[tuple[str, Object]]:
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        query |= {"labelSelector": selector, "resourceVersion": version}
        with self._translated():
            async with await self._open(
                "GET", kind.path(), None, query, seconds + _WATCH_GRACE_SECONDS
            ) as stream:
                async for line in stream.content:
                    event = decode(line)
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                    yield event["type"], event["object"]

    async def execute(self, pod_path: str, container: str, command: Sequence[str], limit: int) -> Executed:
        """As `kubectl exec`, with at most `limit` bytes of output. The caller bounds the time."""

        async def check(response: aiohttp.ClientResponse) -> None:
            if response.status != 101:  # The library would drop the body, which says why.
                raise await self._refusal(response, pod_path)

        query = [("container", container), ("stdout", "true"), ("stderr", "true")]
        query += [("command", word) for word in command]
        channels, size = {name: bytearray() for name in (_STDOUT, _STDERR, _OUTCOME)}, 0
        shared = self._rest.pool_manager
        with self._translated():
            async with aiohttp.ClientSession(
                connector=shared.connector,
                connector_owner=False,
                trust_env=shared.trust_env,
                raise_for_status=check,
            ) as session:
                socket = await session.ws_connect(
                    f"{self._configuration.host}{pod_path}/exec",
                    params=query,
                    protocols=_EXEC_PROTOCOLS,
                    headers=await self._headers(),
                    proxy=self._rest.proxy,
                    server_hostname=self._configuration.tls_server_name,
                )
                try:
                    async for message in socket:
                        if message.type == aiohttp.WSMsgType.BINARY and message.data[:1] in channels:
                            channels[message.data[:1]] += message.data[1:]
                            if (size := size + len(message.data) - 1) > limit:
                                return Executed(b"", b"", f"it printed more than {limit} bytes")
                finally:
                    with suppress(TimeoutError):  # A far end that is silent would be waited for.
                        await asyncio.wait_for(socket.close(), 1)
            if not channels[_OUTCOME]:
                raise ApiError(0, "the connection ended before the command did")
            outcome = decode(bytes(channels[_OUTCOME]))
        failure = "" if outcome.get("status") == "Success" else str(outcome.get("message") or "it failed")
        if failure and outcome.get("reason") != "NonZeroExitCode":
            raise ApiError(outcome.get("code") or 500, failure)
        return Executed(bytes(channels[_STDOUT]), bytes(channels[_STDERR]), failure)

    async def _headers(self) -> dict[str, str]:
        credentials = (await self._configuration.auth_settings()).values()
        return {"User-Agent": f"edgeproxy-hub/{__version__}"} | {
            each["key"]: each["value"] for each in credentials
        }

    async def _open(
        self, method: str, path: str, body: Object | None, query: Mapping[str, str], seconds: float
    ) -> aiohttp.ClientResponse:
        headers = {
            "Accept": "application/json",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
            **await self._headers(),
        }
        response: aiohttp.ClientResponse = await self._rest.request(
            method,
            f"{self._configuration.host}{path}",
            query_params={key: value for key, value in query.items() if value},
            headers=headers,
            body=body,
            _preload_content=False,
            _request_timeout=seconds,
        )
        if response.status < 300:
            return response
        raise await self._refusal(response, path)

    async def _refusal(self, response: aiohttp.ClientResponse, path: str) -> ApiError:
        async with response:
            message = _message(await response.read(), path, response.status)
        if response.status == 401:  # A token file or an exec plugin may have a newer token by now.
            try:
                await _load(self._kubeconfig, self._configuration)
            except FatalError as error:
                message += f"; {error}"
        return ApiError(response.status, message)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or type(error).__name__
            raise ApiError(0, f"no answer from {self._configuration.host}: {cause}") from None
        except (LineTooLong, ValueError) as error:  # Listing again gets past an event that cannot be read.
            raise ApiError(500, f"unreadable answer from {self._configuration.host}: {error}"[:300]) from None

    async def close(self) -> None:
        await self._rest.close()


def run_command(job: Coroutine[Any, Any, _T]) -> _T:
    """For a command on a laptop, which ends at the first error."""
    try:
        return asyncio.run(job)
    except ApiError as error:
        raise FatalError(str(error)) from None


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Client]:
    """Without a file: as kubectl does, $KUBECONFIG or ~/.kube/config, and else the pod's service account."""
    configuration = Configuration()
    await _load(kubeconfig, configuration)
    try:
        client = Client(kubeconfig, configuration)
    except OSError as error:
        raise FatalError(f"cannot load the cluster's certificates: {error}") from None
    try:
        yield client
    finally:
        await client.close()


async def _load(kubeconfig: Path | None, configuration: Configuration) -> None:
    files = _kubeconfig_files(kubeconfig)
    try:
        if files:
            await config.load_kube_config(files, client_configuration=configuration, persist_config=False)
        else:
            config.load_incluster_config(configuration)
    except Exception as error:  # The library lets YAML, key, type and file errors through.
        what = f"cannot use {files}" if files else "not in a pod, and no kubeconfig: give --kubeconfig"
        raise FatalError(f"{what} ({error})") from None


def _kubeconfig_files(given: Path | None) -> str:
    default = Path("~/.kube/config").expanduser()
    return str(given or os.environ.get("KUBECONFIG") or (default if default.exists() else ""))


def _message(content: bytes, path: str, status: int) -> str:
    try:
        return str(dig(msgspec.json.decode(content), "message") or f"HTTP {status}")
    except msgspec.DecodeError:
        for kind in (NODE_GROUP, EDGE_APPLICATION):
            if status == 404 and path.startswith(kind.path()):
                return f"the cluster has no {kind.name} API: apply the CRDs in daemonset/crds"
        return f"HTTP {status}: {content[:200].decode(errors='replace').strip()}"
