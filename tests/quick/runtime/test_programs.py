import asyncio
from pathlib import Path

import pytest

from edgeproxy.runtime import programs
from edgeproxy.runtime.tasks import check_cancelled, in_thread


def test_a_slow_reader_gets_all_of_a_long_input():
    text = "é" * 1_000_000
    assert programs.run(["sh", "-c", "sleep 0.2; cat"], 60, text) == text


@pytest.mark.parametrize(
    ("script", "seconds", "complaint"),
    [
        ("echo no >&2; echo way >&2; exit 1", 60, "^no way$"),
        ("exit 1", 60, "^sh failed$"),
        ("exec sleep 600", 0.1, "^sh did not end within 0.1 s$"),
    ],
)
def test_a_failure_says_why(script, seconds, complaint):
    with pytest.raises(OSError, match=complaint):
        programs.run(["sh", "-c", script], seconds)


async def test_a_cancelled_program_is_gone_before_its_caller_goes_on(tmp_path):
    pid = tmp_path / "pid"
    pid.touch()
    task = asyncio.create_task(in_thread(programs.run, ["sh", "-c", f"echo $$ >{pid}; exec sleep 600"], 600))
    while not pid.read_text():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not Path("/proc", pid.read_text().strip()).exists()  # noqa: ASYNC240
    await in_thread(check_cancelled)  # The next work of that thread is not affected.
