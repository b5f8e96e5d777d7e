import pytest

from edgeproxy.cli import tables


def test_columns_line_up_and_names_cannot_steer_the_terminal(capsys):
    tables.print_table(("name", "kept", "groups"), [("a\x1b[2J\nb", True, ("x", "y")), ("c", False, None)])
    assert capsys.readouterr().out.splitlines() == [
        "NAME          KEPT   GROUPS",
        r"a\x1b[2J\nb   yes    x,y",
        "c             no     -",
    ]


@pytest.mark.parametrize(
    ("seconds", "text"), [(-1, "0s"), (59.9, "59s"), (61, "1m1s"), (7260, "2h1m"), (9e4, "1d1h")]
)
def test_durations(seconds, text):
    assert tables.duration(seconds) == text
