"""How reading a manifest can fail."""


class ManifestError(ValueError):
    """The file as a whole cannot be used."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(f"line {line}: {cause}" if line else cause)
