"""Errors as responses, in the form that each route's clients expect."""

import logging

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from worker.api import (
    ContextError,
    Json,
    OversizeError,
    QueueFullError,
    RequestError,
    TokenwellError,
    UnavailableError,
    UnknownModelError,
    error_line,
)

log = logging.getLogger(__name__)

_STATUS = (
    (UnknownModelError, 404),
    (RequestError, 400),
    (QueueFullError, 429),
    (UnavailableError, 503),
)
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    **_OPENAI_TYPES,
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_OPENAI_CODES = {401: "invalid_api_key", 429: "queue_full"}
_TOO_LONG = "prompt is too long: "  # at these words, Anthropic's clients shorten the history


class Refusal(TokenwellError):
    """A request that is turned away with a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, Refusal):
        return error.status, str(error)
    if isinstance(error, HTTPException):
        return error.status_code, f"{error.detail}."
    if isinstance(error, TokenwellError):
        return next((code for kind, code in _STATUS if isinstance(error, kind)), 500), str(error)
    log.error("A request failed unexpectedly", exc_info=error)
    return 500, f"Internal error ({type(error).__name__}); the server's log has the details."


def reason_for(error: Exception) -> str:
    """For the log, so with nothing of the request's text."""
    if isinstance(error, RequestError):
        return error.reason
    return str(error) if isinstance(error, TokenwellError | HTTPException) else type(error).__name__


def openai_error(error: Exception) -> Json:
    return _openai_body(error, *status_and_message(error))


def anthropic_error(error: Exception) -> Json:
    return _anthropic_body(error, *status_and_message(error))


def error_response(path: str, error: Exception) -> Response:
    status, message = status_and_message(error)
    headers = dict(getattr(error, "headers", None) or {})
    if status in (429, 503):
        headers["Retry-After"] = "1"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if status in (408, 413):
        headers["Connection"] = "close"
    if path.startswith("/generate"):
        return Response(error_line(message), status, headers, "application/json")
    if path.startswith("/v1/messages"):
        return JSONResponse(_anthropic_body(error, status, message), status, headers)
    return JSONResponse(_openai_body(error, status, message), status, headers)


def _anthropic_body(error: Exception, status: int, message: str) -> Json:
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    if isinstance(error, ContextError):
        message = f"{_TOO_LONG}{error.tokens} tokens > {error.context} maximum"
        if not error.counted_all:
            message += " (the rest was not counted)"
    elif isinstance(error, OversizeError) or status == 413:
        message = _TOO_LONG + message
    body: Json = {"type": kind, "message": message.encode(errors="backslashreplace").decode()}
    if getattr(error, "field", None) == "thread":  # at this code, the SDK sends the whole history
        body["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": body}


def _openai_body(error: Exception, status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else _OPENAI_TYPES.get(status, "invalid_request_error")
    code = getattr(error, "code", None) or _OPENAI_CODES.get(status)
    message = message.encode(errors="backslashreplace").decode()
    param = getattr(error, "field", None)
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
