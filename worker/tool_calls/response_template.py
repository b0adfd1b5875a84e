"""This module parses replies for a tokenizer that ships transformers' `response_template`."""

from collections.abc import Collection
from typing import Protocol, cast

from worker.request_types.json_values import Json
from worker.tool_calls.call_reader import deltas_of_call_object
from worker.tool_calls.deltas import Delta, ReasoningDelta
from worker.tool_calls.text_stream import MalformedError
from worker.tool_calls.toolset import Toolset

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")


class ResponseParser(Protocol):
    """This is the part of transformers' `ResponseParser` that is used here."""

    def feed(self, text: str, /) -> list[Json]:
        """Return the events for more text. Raise ValueError if a call is malformed."""

    def finalize(self) -> tuple[Json, list[Json]]:
        """Return the whole message and the last events. Raise ValueError within a call."""


class ResponseTemplateParser:
    """This adapts transformers' parser, which gives a tool call only when it is whole."""

    def __init__(self, inner: object, tools: Toolset, hidden: Collection[str]) -> None:
        """Wrap `inner`, which must see special tokens. Those in `hidden` are dropped afterwards."""
        self._inner = cast(ResponseParser, inner)
        self._tools = tools
        self._hidden_tokens = hidden
        self._open_call_text = ""
        self._has_failed = False  # After a malformed call, all further text is content.

    def feed(self, text: str) -> list[Delta]:
        if self._has_failed:
            return self._text_deltas(text)
        try:
            return self._deltas_of_events(self._inner.feed(text))
        except ValueError:
            self._has_failed = True
            return self._text_deltas(self._open_call_text + text)

    def finish(self, hit_token_limit: bool = False) -> list[Delta]:
        if self._has_failed:
            return []
        try:
            _, events = self._inner.finalize()
            return self._deltas_of_events(events)
        except ValueError:  # The reply ends in the middle of a call.
            return self._text_deltas(self._open_call_text)

    def _deltas_of_events(self, events: list[Json]) -> list[Delta]:
        deltas: list[Delta] = []
        for event in events:
            field = event.get("field")
            if event["type"] == "region_close" and field == "tool_calls":
                deltas += self._close_calls(event["value"])
            elif event["type"] == "region_chunk":
                if field == "content":
                    deltas += self._text_deltas(event["text"])
                elif field in _REASONING_FIELDS:
                    deltas += self._text_deltas(event["text"], ReasoningDelta)
                elif field == "tool_calls":
                    self._open_call_text += event["text"]
        return deltas

    def _close_calls(self, value: object) -> list[Delta]:
        """Return the deltas of one call or a list of calls, or their text if one is rejected."""
        call_objects = value if isinstance(value, list) else [value]
        deltas: list[Delta] = []
        try:
            for call_object in call_objects:
                deltas += deltas_of_call_object(call_object, self._tools)
        except MalformedError:
            deltas = self._text_deltas(self._open_call_text)
        self._open_call_text = ""
        return deltas

    def _text_deltas(self, text: str, delta_type: type[str] = str) -> list[Delta]:
        for token in self._hidden_tokens:
            text = text.replace(token, "")
        return [delta_type(text)] if text else []
