"""Every request writes one log line when it ends."""

import logging
import time
from dataclasses import dataclass, field

log = logging.getLogger("server.requests")

_CLIENT_CLOSED_REQUEST = 499  # This is nginx's status for a client that left before any response.
# These paths are requested so often that their successes are logged only at the debug level.
_QUIET_PATHS = ("/health", "/metrics", "/markdown")
_MAX_PATH_LENGTH = 80
_MAX_REASON_LENGTH = 300


@dataclass
class RequestLog:
    """A request log collects the facts for a request's log line. It never holds the prompt."""

    request_id: str
    method: str
    path: str
    status: int = _CLIENT_CLOSED_REQUEST
    outcome: str | None = None  # This is a finish reason, "disconnected", "refused" or "error".
    reason: str | None = None  # This says why the request was refused, or why it failed.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    started_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None

    def final_outcome(self) -> str:
        """Return the outcome that was recorded, or else the one that the status implies."""
        if self.outcome:
            return self.outcome
        if 400 <= self.status < 500:
            return "refused"
        if self.status >= 500:
            return "error"
        return "ok"

    def write(
        self,
        *,
        body_bytes: int,
        model: str | None,
        adapter: str | None,
        reached_engine: bool,
        queued_seconds: float | None,
    ) -> None:
        """Write the log line, with only the fields that apply to this request."""
        fields: dict[str, object] = {
            "id": self.request_id,
            "method": self.method,
            "path": ascii(self.path[:_MAX_PATH_LENGTH])[1:-1],  # The slice drops the quotes.
            "status": self.status,
            "outcome": self.final_outcome(),
            "body_bytes": body_bytes,
        }
        if model:
            fields["model"] = model
        if adapter:
            fields["adapter"] = adapter
        if reached_engine:
            fields["prompt_tokens"] = self.prompt_tokens
            fields["cached_tokens"] = self.cached_tokens
            fields["completion_tokens"] = self.completion_tokens
        if queued_seconds is not None:
            fields["queue_ms"] = _milliseconds(queued_seconds)
        if self.first_token_at is not None:
            fields["first_token_ms"] = _milliseconds(self.first_token_at - self.started_at)
        fields["total_ms"] = _milliseconds(time.monotonic() - self.started_at)
        if self.reason:
            fields["reason"] = self.reason[:_MAX_REASON_LENGTH]

        is_quiet = self.path in _QUIET_PATHS and not self.reason
        level = logging.DEBUG if is_quiet else logging.INFO
        log.log(level, "request", extra={"fields": fields})


def _milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 1)
