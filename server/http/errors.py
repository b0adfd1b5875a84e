"""This module turns exceptions into responses, in the format that each route's clients expect."""

import logging

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from worker.api import (
    ContextLengthError,
    ConversationTooLargeError,
    Json,
    QueueFullError,
    RequestError,
    TokenwellError,
    UnavailableError,
    UnknownModelError,
    error_line,
)

log = logging.getLogger(__name__)

# The first match wins, so a subclass comes before its base class.
_STATUS_BY_ERROR_CLASS = (
    (UnknownModelError, 404),
    (RequestError, 400),
    (QueueFullError, 429),
    (UnavailableError, 503),
)
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "queue_full"}
_ANTHROPIC_TYPES = {
    **_OPENAI_TYPES,
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
# Anthropic's clients shorten the conversation when an error message starts with these words.
_ANTHROPIC_TOO_LONG = "prompt is too long: "


class HTTPError(TokenwellError):
    """This error rejects a request with a given HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def status_and_message(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and the message for the client. An unexpected error is also logged."""
    if isinstance(error, HTTPError):
        return error.status, str(error)
    if isinstance(error, HTTPException):
        return error.status_code, f"{error.detail}."
    for error_class, status in _STATUS_BY_ERROR_CLASS:
        if isinstance(error, error_class):
            return status, str(error)
    if isinstance(error, TokenwellError):
        return 500, str(error)
    log.error("A request failed unexpectedly", exc_info=error)
    return 500, f"Internal error ({type(error).__name__}); the server's log has the details."


def loggable_reason(error: Exception) -> str:
    """Return a description of the error for the log. It quotes none of the request's text."""
    if isinstance(error, RequestError):
        return error.loggable_message
    if isinstance(error, TokenwellError | HTTPException):
        return str(error)
    return type(error).__name__


def openai_error(error: Exception) -> Json:
    """Return the error as the JSON object of OpenAI's API."""
    status, message = status_and_message(error)
    return _openai_body(error, status, message)


def anthropic_error(error: Exception) -> Json:
    """Return the error as the JSON object of Anthropic's API."""
    status, message = status_and_message(error)
    return _anthropic_body(error, status, message)


def error_response(path: str, error: Exception) -> Response:
    """Return the response for an error, in the format of the protocol that `path` belongs to."""
    status, message = status_and_message(error)
    headers = dict(getattr(error, "headers", None) or {})
    if status in (429, 503):
        headers["Retry-After"] = "1"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if status in (408, 413):
        headers["Connection"] = "close"

    if path.startswith("/generate"):
        return Response(error_line(message), status, headers, media_type="application/json")
    if path.startswith("/v1/messages"):
        return JSONResponse(_anthropic_body(error, status, message), status, headers)
    return JSONResponse(_openai_body(error, status, message), status, headers)


def _anthropic_body(error: Exception, status: int, message: str) -> Json:
    if isinstance(error, ContextLengthError):
        message = f"{_ANTHROPIC_TOO_LONG}{error.tokens} tokens > {error.max_model_len} maximum"
        if not error.counted_all:
            message += " (the rest was not counted)"
    elif isinstance(error, ConversationTooLargeError) or status == 413:
        message = _ANTHROPIC_TOO_LONG + message

    default_type = "api_error" if status >= 500 else "invalid_request_error"
    body: Json = {
        "type": _ANTHROPIC_TYPES.get(status, default_type),
        "message": _escape_surrogates(message),
    }
    if getattr(error, "field", None) == "thread":
        # This code makes Anthropic's SDK try again with the whole conversation.
        body["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": body}


def _openai_body(error: Exception, status: int, message: str) -> Json:
    default_type = "server_error" if status >= 500 else "invalid_request_error"
    body = {
        "message": _escape_surrogates(message),
        "type": _OPENAI_TYPES.get(status, default_type),
        "param": getattr(error, "field", None),
        "code": getattr(error, "code", None) or _OPENAI_CODES.get(status),
    }
    return {"error": body}


def _escape_surrogates(message: str) -> str:
    """Return text that can be encoded as UTF-8, even if it quotes a request's lone surrogate."""
    return message.encode(errors="backslashreplace").decode()
