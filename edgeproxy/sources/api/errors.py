"""How a request can fail. None of these ends the agent, or changes the store."""

_MAX_RETRY_AFTER = 300
_ADVICE = {401: "; check the token", 403: "; the agent's role needs list and watch on it"}


class SourceError(Exception):
    """The message is the cause, in words for the operator."""

    reason = "ApiFailing"
    retry_after = 0.0


class LinkError(SourceError):
    """No reply, or half of one."""

    reason = "ApiUnreachable"

    def __init__(self, message: str, refused: bool = False, silent: bool = False) -> None:
        super().__init__(message)
        self.refused = refused  # The host is there, and no server runs on it.
        self.silent = silent  # Nothing came in time. Otherwise the other end, or the network, said no.


class BadReplyError(SourceError):
    """A reply that is too large, unreadable, or not to be believed."""

    reason = "BadReply"


class TooLargeError(BadReplyError):
    """The cluster has more than the agent may hold. Each try costs a list, so tries are rare."""

    retry_after = _MAX_RETRY_AFTER


class BehindError(SourceError):
    """A watch lags by more than a list would take."""


class StatusError(SourceError):
    def __init__(self, code: int, message: str, retry_after: str = "", next_page: str = "") -> None:
        super().__init__(f"the API server answers {code}: {message[:300]}{_ADVICE.get(code, '')}")
        self.code, self.message = code, message
        self.next_page = next_page  # With a 410 for a page: a token for the rest, at a newer version.
        self.reason = "ApiDenied" if code in (401, 403) else "ApiFailing"
        if retry_after.isascii() and retry_after.isdecimal():
            self.retry_after = min(float(retry_after), _MAX_RETRY_AFTER)
