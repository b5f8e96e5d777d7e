"""The one adapter over kubernetes_asyncio. Objects stay plain JSON: its models cost twenty times the CPU."""

import asyncio
import os
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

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

_T = TypeVar("_T")


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status  # 0: there was no answer.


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

    async def pages(self, kind: Kind, selector: str = "") -> AsyncIterator[Object]:
        query = {"labelSelector": selector, "limit": str(PAGE), "continue": ""}
        while True:
            page = await self.request("GET", kind.path(), None, **query)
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

    async def _open(
        self, method: str, path: str, body: Object | None, query: Mapping[str, str], seconds: float
    ) -> aiohttp.ClientResponse:
        headers = {
            "Accept": "application/json",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
            "User-Agent": f"edgeproxy-hub/{__version__}",
        }
        for credential in (await self._configuration.auth_settings()).values():
            headers[credential["key"]] = credential["value"]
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
        async with response:
            message = _message(await response.read(), path, response.status)
        if response.status == 401:  # A token file or an exec plugin may have a newer token by now.
            try:
                await _load(self._kubeconfig, self._configuration)
            except FatalError as error:
                message += f"; {error}"
        raise ApiError(response.status, message)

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
