"""Whose API server this is."""

from urllib.parse import urlsplit

from edgeproxy.sources import limits
from edgeproxy.sources.api.client import Client, read_some
from edgeproxy.sources.api.reflector import Reflector
from edgeproxy.sources.decode import NAMESPACES
from edgeproxy.sources.platforms.kubeedge import MetaServerReflector
from edgeproxy.sources.platforms.openyurt import YurtHubReflector

KUBERNETES, KUBEEDGE, OPENYURT = "kubernetes", "kubeedge", "openyurt"
REFLECTORS: dict[str, type[Reflector]] = {
    KUBERNETES: Reflector,
    KUBEEDGE: MetaServerReflector,
    OPENYURT: YurtHubReflector,
}

_PORTS = {10550: KUBEEDGE, 10261: OPENYURT, 10268: OPENYURT}


async def detect_platform(client: Client) -> str:
    """Raises SourceError. It asks for no discovery document, which an edge platform may not have."""
    for server in (await client.access.credentials()).servers:
        if platform := _PORTS.get(urlsplit(server).port or 0):
            return platform
    async with client.request(NAMESPACES.path, {"limit": "1"}) as reply:
        await read_some(reply, limits.ERROR_BYTES)
        # kube-apiserver puts this on every reply, and MetaServer on none. A wrong "kubeedge" costs only
        # extra lists, where a wrong "kubernetes" could take cloudcore down.
        return KUBERNETES if b"audit-id" in reply.headers else KUBEEDGE
