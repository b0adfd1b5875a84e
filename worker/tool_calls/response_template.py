"""Replies of a tokenizer that ships a response template."""

from collections.abc import Collection
from typing import Any

from worker.tool_calls.call_reader import as_call
from worker.tool_calls.deltas import Delta, ReasoningDelta
from worker.tool_calls.text_stream import MalformedError
from worker.tool_calls.toolset import Toolset


class TemplateParser:
    """Over transformers' ResponseParser, which gives a call only when it is whole."""

    _THOUGHTS = ("thinking", "reasoning", "reasoning_content")

    def __init__(self, inner: Any, tools: Toolset, hidden: Collection[str]) -> None:
        """It needs to see control tokens, and those that it passes on are `hidden`."""
        self._inner, self._tools, self._hidden = inner, tools, hidden
        self._call_text = ""  # of the call being written
        self._broken = False

    def feed(self, text: str) -> list[Delta]:
        if not self._broken:
            try:
                return self._pieces(self._inner.feed(text))
            except ValueError:  # a call that is not well formed
                self._broken, text = True, self._call_text + text
        return self._shown(text, str)

    def finish(self, cut: bool = False) -> list[Delta]:
        try:
            return [] if self._broken else self._pieces(self._inner.finalize()[1])
        except ValueError:  # cut off in the middle of a call
            return self._shown(self._call_text, str)

    def _shown(self, text: str, kind: type[str]) -> list[Delta]:
        for token in self._hidden:
            text = text.replace(token, "")
        return [kind(text)] if text else []

    def _pieces(self, events: list[dict[str, Any]]) -> list[Delta]:
        pieces: list[Delta] = []
        for event in events:
            field = event.get("field")
            if event["type"] == "region_chunk" and field in ("content", *self._THOUGHTS):
                pieces += self._shown(event["text"], str if field == "content" else ReasoningDelta)
            elif event["type"] == "region_chunk" and field == "tool_calls":
                self._call_text += event["text"]
            elif event["type"] == "region_close" and field == "tool_calls":
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                try:
                    pieces += [piece for value in values for piece in as_call(value, self._tools)]
                except MalformedError:
                    pieces += self._shown(self._call_text, str)
                self._call_text = ""
        return pieces
