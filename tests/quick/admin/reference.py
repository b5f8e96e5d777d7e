"""The tables of commands and flags in docs/reference.md. Run this file to write them anew."""

import re
from pathlib import Path

import click

from edgeproxy.cli.commands import edgeproxy

PAGE = Path(__file__).parents[3] / "docs/reference.md"


def commands(group=edgeproxy, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def command_table():
    rows = []
    for name, command in commands():
        words = [
            each.metavar or each.name.upper() for each in command.params if isinstance(each, click.Argument)
        ]
        rows.append([f"`{' '.join([name, *words])}`", " ".join(command.help.split("\n\n")[0].split())])
    return table(["Command", "What it does"], rows)


def describe(flag):
    value = (
        "|".join(flag.type.choices)
        if isinstance(flag.type, click.Choice)
        else flag.metavar or flag.type.name.split()[0].upper()
    )
    default = " ".join(flag.default) if isinstance(flag.default, tuple) else flag.default
    has_default = not flag.is_flag and isinstance(default, str | int | float | Path)
    usage = ", ".join(flag.opts) + ("" if flag.is_flag else f" {value}")
    return f"`{usage}`", f"`{default}`" if has_default else "", flag.help


def flag_tables():
    """One table for each set of commands that share flags."""
    users, shared = {}, {}
    for name, command in commands():
        for flag in command.params:
            if isinstance(flag, click.Option):
                users.setdefault(describe(flag), []).append(f"`{name}`")
    for row, names in users.items():
        shared.setdefault(", ".join(names), []).append(row)
    return "\n".join(
        f"For {names}:\n\n{table(['Flag', 'Default', 'Meaning'], rows)}" for names, rows in shared.items()
    )


def written_anew():
    text = PAGE.read_text()
    for marker, content in (("commands", command_table()), ("flags", flag_tables())):
        before, after = re.split(rf"<!-- {marker} -->\n.*?<!-- end -->", text, flags=re.S)
        text = f"{before}<!-- {marker} -->\n\n{content}\n<!-- end -->{after}"
    return text


if __name__ == "__main__":
    PAGE.write_text(written_anew())
