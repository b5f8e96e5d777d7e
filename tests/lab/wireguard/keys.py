"""Keys for labs, and a Directory that runs in the test's process."""

import asyncio
import base64
import hashlib

from edgeproxy.cluster import names
from edgeproxy.lab import objects
from edgeproxy.lab.waiting import wait_for
from edgeproxy.runtime.config import WireGuardConfig
from edgeproxy.site.wireguard import key_files
from edgeproxy.site.wireguard.directory import Directory, Timings
from edgeproxy.site.wireguard.identity import Identity, numbers_for
from edgeproxy.site.wireguard.publication import Publication, metadata_for, publication_for
from tests.lab.control_plane import ApiError
from tests.lab.sources.running import RunningFeed

_QUICK = Timings(publish=(0.1, 0.5), save=0.05, disk_retry=0.1)


def identity_of(node):
    """It makes the node's private key, if there is none yet."""
    key = key_files.ensure_key(key_files.private_key_path(node.state_dir, node.name))
    return Identity(node.name, numbers_for(node.name)[0], key)


def keyed_node(node, group=""):
    """As `objects.node`, with the node's key, as an administrator writes it where there is no API server."""
    metadata = metadata_for(publication_for(identity_of(node), None))
    manifest = objects.node(node, group, metadata["labels"])
    manifest["metadata"]["annotations"] = metadata["annotations"]
    return manifest


def made_up_key(seed):
    return base64.b64encode(hashlib.sha256(seed.encode()).digest()).decode()


def published(name, *keys):
    """The patch by which a node publishes a key: by default one made up from its name."""
    keys = keys or (made_up_key(name),)
    return {"metadata": metadata_for(Publication(numbers_for(name)[0], keys[0], keys[-1]))}


def add_peer(api, name, group="far", key=None):
    """A Node with a key, and no agent."""
    manifest, metadata = objects.node(name, group), published(name, key or made_up_key(name))["metadata"]
    manifest["metadata"]["labels"] |= metadata["labels"]
    manifest["metadata"]["annotations"] = metadata["annotations"]
    api.apply(manifest)
    return manifest


def annotation_of(api, name):
    return api.find(f"/api/v1/nodes/{name}")["metadata"].get("annotations", {}).get(names.WIREGUARD, "")


def refusal_of(api, token, name, patch, part="/status", dry_run=True):
    """Why the API server refuses this patch of a Node from the holder of the token. None if it does not."""
    admin, api.token = api.token, token
    try:
        api.request("PATCH", f"/api/v1/nodes/{name}{part}{'?dryRun=All' * dry_run}", patch)
    except ApiError as error:
        return str(error)
    finally:
        api.token = admin
    return None


def wait_for_policy(api, token, name):
    """The API server takes a second or so to enforce a new policy."""
    patch = {"metadata": {"annotations": {names.WIREGUARD_ACCEPTED: "x"}}}
    wait_for(lambda: "ValidatingAdmissionPolicy" in (refusal_of(api, token, name, patch) or ""), "the policy")


class RunningDirectory(RunningFeed):
    def __init__(self, netns, source, state_dir, name="here", rendezvous=("cloud",), wanted=(), **settings):
        super().__init__(netns, source, state_dir, name, True, wireguard=WireGuardConfig("all"), **settings)
        self.call(self._start(rendezvous, wanted))

    async def _start(self, rendezvous, wanted):
        self.directory = Directory(self.context, self.feed, rendezvous, _QUICK)
        self.directory.want(wanted)
        self._task = asyncio.create_task(self.directory.run())
        await self.directory.loaded()

    def do(self, method, *arguments):
        async def on_the_loop():
            return getattr(self.directory, method)(*arguments)

        return self.call(on_the_loop())

    def keys(self):
        if self._task.done():
            self._task.result()
        return {name: peer.public_key for name, peer in self.directory.peers.items()}

    def wait_keys(self, **expected):
        self.wait(lambda: self.keys() == expected, f"the keys {expected}")
