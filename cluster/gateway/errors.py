"""How a failure reaches a client."""

import logging

from grpc import StatusCode

from shardline.models.errors import InputError, SetupError

log = logging.getLogger(__name__)


class Refusal(Exception):
    def __init__(self, code: StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def status_of(error: Exception) -> StatusCode:
    if isinstance(error, Refusal):
        return error.code
    if isinstance(error, InputError):
        return StatusCode.INVALID_ARGUMENT
    return StatusCode.FAILED_PRECONDITION if isinstance(error, SetupError) else StatusCode.INTERNAL


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if (code := status_of(error)) != StatusCode.INTERNAL:
        return Refusal(code, str(error))
    log.error("A request failed unexpectedly.", exc_info=error)
    return Refusal(StatusCode.INTERNAL, "The server failed unexpectedly; its log has the cause.")


def quoted(text: str) -> str:
    """A client's own words, safe to put in a status or a log."""
    return ascii(text[:80])
