"""This module writes the JSON lines of /generate_stream, which GLM-4-Voice's client reads."""

import json
from dataclasses import asdict

from streaming import TokenEvent, TokenScore


def token_line(event: TokenEvent) -> bytes:
    """Return a token's line. The last token's line also has the finish reason and usage."""
    line: dict[str, object] = {"token_id": event.token_id, "text": event.text, "error_code": 0}
    if event.score:
        line.update(score_fields(event.score))
    if event.usage:
        line["finish_reason"] = event.finish_reason
        line["usage"] = asdict(event.usage)
    return _encode_line(line)


def score_fields(score: TokenScore) -> dict[str, object]:
    """Return the fields that give a token's log-probability, and those of its alternatives."""
    alternatives = [{"token_id": token_id, "logprob": logprob} for token_id, logprob in score.top]
    return {"logprob": score.logprob, "top_logprobs": alternatives}


def error_line(message: str) -> bytes:
    """Return the line that ends a stream with an error."""
    return _encode_line({"text": message, "error_code": 1})


def _encode_line(line: dict[str, object]) -> bytes:
    # The output is ASCII, because clients that split decoded text into lines also split at U+2028.
    return json.dumps(line).encode() + b"\n"
