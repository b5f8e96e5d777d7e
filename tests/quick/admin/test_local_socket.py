import asyncio
import socket
import stat

import pytest

from edgeproxy.admin import local_socket
from edgeproxy.admin.local_socket import NoAgentError, Question, ask
from edgeproxy.runtime.errors import FatalError


async def answer(question):
    if question.about == "doctor":
        raise ZeroDivisionError
    if question.about == "explain":
        raise FatalError(f"there is no {question.name}")
    return [question.about] * 100_000


@pytest.fixture
async def folder(tmp_path):
    folder = tmp_path / ("longer-than-a-socket-path-may-be-" * 4)
    folder.mkdir()
    with local_socket.listen(folder) as listener:
        serving = asyncio.create_task(local_socket.serve(listener, answer))
        yield folder
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)


def asking(folder, *question):
    return asyncio.to_thread(ask, folder, Question(*question), list[str])


async def test_answers_and_errors_come_through(folder):
    with pytest.raises(FatalError, match="there is no web"):
        await asking(folder, "explain", "default", "web")
    with pytest.raises(FatalError, match="failed to answer"):
        await asking(folder, "doctor")
    assert await asking(folder, "status") == ["status"] * 100_000
    assert stat.S_IMODE((folder / local_socket.NAME).stat().st_mode) == 0o600


@pytest.mark.parametrize("sent", [b"", b"\xff\n", b'{"about": "reboot"}\n', b"[" * 20_000])
async def test_a_confused_client_holds_up_nobody(folder, monkeypatch, sent):
    monkeypatch.chdir(folder)
    with socket.socket(socket.AF_UNIX) as confused:
        confused.connect(local_socket.NAME)
        confused.sendall(sent)
        assert await asking(folder, "services")


def test_a_socket_left_by_a_dead_agent_is_no_agent(tmp_path):
    local_socket.listen(tmp_path).close()
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(NoAgentError, match="kubectl exec"):
            ask(folder, Question("status"), list)


async def test_the_name_is_wanted_back_only_once_the_other_agent_stops_listening(folder):
    with local_socket.listen(folder), pytest.raises(TimeoutError):  # Long enough to fill its backlog.
        await asyncio.wait_for(local_socket.watch_name(folder, 0), 0.1)
    with pytest.raises(local_socket.AbandonedError):
        await local_socket.watch_name(folder, 0)
