"""Keys for labs with no API server, where an administrator writes them into the manifests."""

from edgeproxy.lab import objects
from edgeproxy.site.wireguard import key_files
from edgeproxy.site.wireguard.identity import Identity, numbers_for
from edgeproxy.site.wireguard.publication import metadata_for, publication_for


def identity_of(node):
    """It makes the node's private key, if there is none yet."""
    key = key_files.ensure_key(key_files.private_key_path(node.state_dir, node.name))
    return Identity(node.name, numbers_for(node.name)[0], key)


def keyed_node(node, group=""):
    """As `objects.node`, with the node's key."""
    metadata = metadata_for(publication_for(identity_of(node), None))
    manifest = objects.node(node, group, metadata["labels"])
    manifest["metadata"]["annotations"] = metadata["annotations"]
    return manifest
