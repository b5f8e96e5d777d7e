"""How a request can fail. None of these ends the agent, or changes the store."""

_MAX_RETRY_AFTER = 300


class SourceError(Exception):
    """The message is the cause, in words for the operator."""

    reason = "ApiFailing"
    retry_after = 0.0


class LinkError(SourceError):
    """No reply, or half of one."""

    reason = "ApiUnreachable"

    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused  # The host is there, and no server runs on it.


class BadReplyError(SourceError):
    """A reply that is too large, unreadable, or not to be believed."""

    reason = "BadReply"


class StatusError(SourceError):
    def __init__(self, code: int, message: str, retry_after: str = "") -> None:
        advice = {401: "; check the token", 403: "; the agent's role needs list and watch on it"}.get(
            code, ""
        )
        super().__init__(f"the API server answers {code}: {message[:300]}{advice}")
        self.code, self.message = code, message
        self.reason = "ApiDenied" if code in (401, 403) else "ApiFailing"
        if retry_after.isascii() and retry_after.isdecimal():
            self.retry_after = min(float(retry_after), _MAX_RETRY_AFTER)
