"""Whose API server this is."""

from urllib.parse import urlsplit

from edgeproxy.sources import limits
from edgeproxy.sources.api.client import Client
from edgeproxy.sources.decode import NAMESPACES

KUBERNETES, KUBEEDGE, OPENYURT = "kubernetes", "kubeedge", "openyurt"

_PORTS = {10550: KUBEEDGE, 10261: OPENYURT, 10268: OPENYURT}


async def detect_platform(client: Client, given: str) -> str:
    """Raises SourceError. It asks for no discovery document, which an edge platform may not have."""
    servers = (await client.access.credentials()).servers
    by_port = next(filter(None, (_PORTS.get(urlsplit(server).port or 0) for server in servers)), None)
    # MetaServer's port wins over the flag, since a watch on other Nodes there can cut this one off.
    if given != "auto" and by_port != KUBEEDGE:
        return given
    if by_port:
        return by_port
    async with client.request(NAMESPACES.path, {"limit": "1"}) as reply:
        await client.read_some(reply, limits.ERROR_BYTES)
        # kube-apiserver puts this on every reply, and MetaServer on none. A wrong "kubeedge" costs only
        # extra lists, where a wrong "kubernetes" could take cloudcore down.
        return KUBERNETES if b"audit-id" in reply.headers else KUBEEDGE
