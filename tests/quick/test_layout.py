"""What the code says of itself is held by a contract."""

import ast
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_module_that_claims_no_io_is_under_the_contract():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (held,) = [each["source_modules"] for each in contracts if each["name"] == "The core does no I/O"]
    claiming = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in (ROOT / "edgeproxy").rglob("*.py")
        if re.search(r"no\s+I/O", ast.get_docstring(ast.parse(path.read_text())) or "", re.IGNORECASE)
    }
    assert claiming
    assert {
        name for name in claiming if not f"{name}.".startswith(tuple(f"{each}." for each in held))
    } == set()
