"""How commands print: aligned columns for people, as kubectl has them, and JSON for programs."""

import textwrap
from collections.abc import Iterable, Sequence

import click
import msgspec

NOTHING = "-"
COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}  # By a finding's result.
_GAP = "   "
_WIDTH = 100


def print_json(report: object) -> None:
    """Takes Structs as well as plain data."""
    click.echo(msgspec.json.format(msgspec.json.encode(report), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """One line a row, never wrapped or cut, so that grep and awk work on it."""
    for line in aligned([[name.upper() for name in header], *([cell(each) for each in row] for row in rows)]):
        click.echo(indent + line)


def print_fields(fields: Iterable[tuple[str, object]], indent: str = "") -> None:
    for line in aligned([[f"{name}:", cell(value)] for name, value in fields]):
        click.echo(indent + line)


def print_heading(text: str) -> None:
    click.echo()
    click.secho(printable(text), bold=True)


def print_paragraph(text: str, indent: str = "") -> None:
    lines = textwrap.wrap(
        printable(text), _WIDTH - len(indent), break_long_words=False, break_on_hyphens=False
    )
    click.echo("\n".join(indent + line for line in lines))


def cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return NOTHING if value is None or value == "" else printable(str(value))


def printable(text: str) -> str:
    """Names and annotations are what users wrote, and must not be able to steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    """The two largest units, such as 3h12m."""
    whole = max(0, int(seconds))
    for large, large_name, small, small_name in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if whole >= large:
            return f"{whole // large}{large_name}{whole % large // small}{small_name}"
    return f"{whole}s"


def aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [_GAP.join(map(str.ljust, line, widths)).rstrip() for line in lines]
