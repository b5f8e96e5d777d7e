"""The socket through which commands ask the agent: one line of JSON each way, for the agent's owner only."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct

from edgeproxy.runtime.errors import FatalError

NAME = "admin.sock"
BACKLOG = 32
MAX_QUESTION_BYTES = 4096
QUESTION_SECONDS = 2
ANSWER_SECONDS = 30

log = logging.getLogger(__name__)

_Report = TypeVar("_Report")


class Question(Struct, frozen=True):
    about: Literal["status", "services", "explain", "doctor"]
    namespace: str = ""
    name: str = ""


class _Answer(Struct, frozen=True):
    report: Raw = Raw(b"null")
    error: str = ""


class NoAgentError(FatalError):
    """Nothing listens on the socket."""


class AbandonedError(Exception):
    """The socket's name no longer leads to any agent."""


def listen(state_dir: Path) -> socket.socket:
    """Takes the name from a predecessor in one step. The socket is private before it listens."""
    listener = _new_socket()
    try:
        with _short_path(state_dir) as folder:
            draft = folder / f"{NAME}.new"
            draft.unlink(missing_ok=True)
            listener.bind(str(draft))
            draft.chmod(0o600)
            listener.listen(BACKLOG)
            draft.replace(folder / NAME)
    except OSError:
        listener.close()
        raise
    return listener


async def serve(listener: socket.socket, answer: Callable[[Question], Awaitable[object]]) -> None:
    """One client at a time, which bounds the memory. `answer` raises FatalError where there is no answer."""
    loop = asyncio.get_running_loop()
    while True:
        try:
            connection, _ = await loop.sock_accept(listener)
        except OSError:  # Out of descriptors, for now.
            await asyncio.sleep(1)
            continue
        with connection, suppress(OSError):
            line = b""
            async with asyncio.timeout(QUESTION_SECONDS):
                while not line.endswith(b"\n") and len(line) < MAX_QUESTION_BYTES:
                    line += await loop.sock_recv(connection, MAX_QUESTION_BYTES) or b"\n"
            async with asyncio.timeout(ANSWER_SECONDS):
                await loop.sock_sendall(connection, await _reply(line, answer))


async def watch_name(state_dir: Path, every: float) -> None:
    """Raise AbandonedError once nothing listens under the name.

    A standby takes the name while the leader is slow to answer, and stops listening when it answers again.
    """
    while True:
        await asyncio.sleep(every)
        try:
            with _short_path(state_dir) as folder, _new_socket() as caller:
                caller.connect(str(folder / NAME))
        except (FileNotFoundError, ConnectionRefusedError):
            raise AbandonedError from None
        except OSError:
            pass  # The listener is busy, or this process is out of descriptors.


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


async def _reply(line: bytes, answer: Callable[[Question], Awaitable[object]]) -> bytes:
    try:
        question = msgspec.json.decode(line, type=Question)
    except ValueError as error:
        return msgspec.json.encode(_Answer(error=f"the agent cannot read the question: {error}"))
    try:
        return msgspec.json.encode({"report": await answer(question)}, enc_hook=os.fspath)
    except FatalError as error:
        return msgspec.json.encode(_Answer(error=str(error)))
    except Exception:  # A fault in a report must not cost the node its network.
        log.exception("cannot answer a question about %s", question.about)
        return msgspec.json.encode(_Answer(error="the agent failed to answer: see its log"))


def ask(state_dir: Path, question: Question, kind: type[_Report]) -> _Report:
    path = state_dir / NAME
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(ANSWER_SECONDS)
        try:
            with _short_path(state_dir) as folder:
                connection.connect(str(folder / NAME))
            connection.sendall(msgspec.json.encode(question) + b"\n")
            with connection.makefile("rb") as stream:
                answer = msgspec.json.decode(stream.read(), type=_Answer)
            if answer.error:
                raise FatalError(answer.error)
            return msgspec.json.decode(answer.report, type=kind, dec_hook=_path)
        except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError):
            raise NoAgentError(
                f"no agent answers at {path}: run this on the node, or with `kubectl exec` in the agent's pod"
            ) from None
        except PermissionError:
            raise FatalError(f"{path} is only for the agent's owner: run this as root") from None
        except OSError as error:
            raise FatalError(f"the agent at {path} did not answer: {error}") from None
        except msgspec.DecodeError as error:
            raise FatalError(f"the agent's answer cannot be read ({error}): is it another release?") from None


def _path(kind: type, text: Any) -> Path:
    return Path(text)


@contextmanager
def _short_path(folder: Path) -> Iterator[Path]:
    """A socket's path holds only 107 bytes, however long the folder's is."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
