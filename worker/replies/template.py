"""Replies of a tokenizer that ships a response template."""

import json
from typing import Any

from worker.replies.calls import as_call
from worker.replies.pieces import Piece, Reasoning


class TemplateParser:
    """Over transformers' ResponseParser."""

    _THOUGHTS = ("thinking", "reasoning", "reasoning_content")

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._call_text = ""  # of the call being written
        self._broken = False

    def feed(self, text: str) -> list[Piece]:
        if self._broken:
            return [text] if text else []
        try:
            return self._pieces(self._inner.feed(text))
        except ValueError:  # a call that is not well formed
            self._broken = True
            return [self._call_text + text]

    def finish(self) -> list[Piece]:
        try:
            return [] if self._broken else self._pieces(self._inner.finalize()[1])
        except ValueError:  # cut off in the middle of a call
            return [self._call_text] if self._call_text else []

    def _pieces(self, events: list[dict[str, Any]]) -> list[Piece]:
        pieces: list[Piece] = []
        for event in events:
            field = event.get("field")
            if event["type"] == "region_chunk" and field in ("content", *self._THOUGHTS):
                pieces.append(event["text"] if field == "content" else Reasoning(event["text"]))
            elif event["type"] == "region_chunk" and field == "tool_calls":
                self._call_text += event["text"]
            elif event["type"] == "region_close" and field == "tool_calls":
                self._call_text = ""
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                pieces += [as_call(value, None) or json.dumps(value) for value in values]
        return pieces
