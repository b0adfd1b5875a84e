"""The lines of /generate_stream, which GLM-4-Voice's client reads."""

import json
from dataclasses import asdict
from typing import Any

from streaming import TokenEvent, TokenScore


def token_line(event: TokenEvent) -> bytes:
    line: dict[str, Any] = {"token_id": event.token_id, "text": event.text, "error_code": 0}
    if event.score:
        line.update(score_fields(event.score))
    if event.usage:
        line.update(finish_reason=event.finish_reason, usage=asdict(event.usage))
    return _encode(line)


def score_fields(score: TokenScore) -> dict[str, Any]:
    top = [{"token_id": token, "logprob": logprob} for token, logprob in score.top]
    return {"logprob": score.logprob, "top_logprobs": top}


def error_line(message: str) -> bytes:
    return _encode({"text": message, "error_code": 1})


def _encode(line: dict[str, Any]) -> bytes:
    # ASCII only: clients that split decoded text into lines also split at U+2028.
    return json.dumps(line).encode() + b"\n"
