"""What the doctor says."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from msgspec import Struct

Result: TypeAlias = Literal["ok", "skipped", "warning", "error"]
Results: TypeAlias = Iterator[tuple[Result, str, str]]  # (result, message, remedy)


class Finding(Struct, frozen=True):
    check: str
    result: Result
    message: str = ""
    remedy: str = ""
