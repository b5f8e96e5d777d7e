"""A stand-in for the cluster where none is needed: a folder that agents read with `--manifests`."""

import json
from pathlib import Path

from edgeproxy.lab.objects import Manifest


class ManifestFolder:
    """Has the `apply`, `delete` and `agent_flags` of a ControlPlane. Each call is one atomic change."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.agent_flags: tuple[str | Path, ...] = ("--manifests", folder)
        self._objects: dict[tuple[str, str, str], Manifest] = {}
        folder.mkdir()
        self._write()

    def apply(self, *manifests: Manifest) -> None:
        self._objects |= {_identity(manifest): manifest for manifest in manifests}
        self._write()

    def delete(self, *manifests: Manifest) -> None:
        for manifest in manifests:
            del self._objects[_identity(manifest)]
        self._write()

    def _write(self) -> None:
        draft = self.folder.with_suffix(".draft")
        draft.write_text(
            json.dumps({"apiVersion": "v1", "kind": "List", "items": list(self._objects.values())})
        )
        draft.replace(self.folder / "cluster.json")


def _identity(manifest: Manifest) -> tuple[str, str, str]:
    return manifest["kind"], manifest["metadata"].get("namespace", ""), manifest["metadata"]["name"]
