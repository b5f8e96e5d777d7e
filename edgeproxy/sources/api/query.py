"""Which objects to ask for, and in what form. No I/O."""

from msgspec import Struct

from edgeproxy.cluster.records import Key
from edgeproxy.sources.decode import Resource

JSON = "application/json"
PRODUCT = "edgeproxy"  # In User-Agent. YurtHub filters slices for some products, and we need them whole.


class Query(Struct, frozen=True):
    resource: Resource
    labels: str = ""
    fields: str = ""
    metadata_only: bool = False
    rows: bool = False  # Watch Nodes as table rows, which have no labels.
    # With `rows`: the label that the selector shows each of its Nodes to have.
    known_label: tuple[str, str] | None = None
    pinned_labels: frozenset[str] | None = None  # For this Node as a row: the labels that must stay current.
    product: str = PRODUCT
    namespace: str = ""
    may_be_empty: bool = False  # For slices. Other lists of them have at least that of default/kubernetes.

    @property
    def path(self) -> str:
        prefix, _, plural = self.resource.path.rpartition("/")
        return f"{prefix}/namespaces/{self.namespace}/{plural}" if self.namespace else self.resource.path

    def selectors(self) -> dict[str, str]:
        both = {"labelSelector": self.labels, "fieldSelector": self.fields}
        return {name: value for name, value in both.items() if value}

    def accept(self, encoding: str = JSON, suffix: str = "") -> str:
        """Plain JSON is always the fallback."""
        partial = f";as=PartialObjectMetadata{suffix};g=meta.k8s.io;v=v1" if self.metadata_only else ""
        return ",".join(dict.fromkeys((encoding + partial, JSON)))


def query_by_key(resource: Resource, key: Key) -> Query:
    """A list of one object needs no further right, as a get would."""
    fields = {"metadata.namespace": key[0], "metadata.name": key[1]}
    return Query(
        resource, fields=",".join(f"{name}={escaped(value)}" for name, value in fields.items() if value)
    )


def escaped(value: str) -> str:
    """For a field selector."""
    return value.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
