"""Tool calls in a reply, as it streams.

A call is given out when it is whole. What only looked like one is given out as content.
"""

import json

from streaming.stops import partial_match
from worker.replies.pieces import Call, Parser, Piece

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"


class TaggedCalls:
    """Hermes and Qwen: <tool_call>{"name": ..., "arguments": ...}</tool_call>, anywhere."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._held = ""
        self._called = False

    def feed(self, text: str) -> list[Piece]:
        self._held += text
        pieces: list[Piece] = []
        while True:
            start = self._held.find(CALL_OPEN)
            # Whitespace waits too: before a call, it is not content.
            before = self._held[: start if start >= 0 else partial_match(self._held, CALL_OPEN)]
            if content := before.rstrip():
                pieces.append(content)
                self._held, self._called = self._held[len(content) :], False
            if start < 0 or not (call := self._take_call(closed=True)):
                return pieces
            pieces.append(call)

    def finish(self) -> list[Piece]:
        call = self._take_call(closed=False) if CALL_OPEN in self._held else None
        rest = self._held if self._held.strip() or not self._called else ""
        return [piece for piece in (call, rest) if piece]

    def _take_call(self, closed: bool) -> Call | None:
        if closed and CALL_CLOSE not in self._held:
            return None
        calls, rest = _leading_calls(self._held.partition(CALL_OPEN)[2], self._names, most=1)
        rest = rest.lstrip()
        if not calls or not (rest.startswith(CALL_CLOSE) or (not closed and not rest)):
            return None
        self._held, self._called = rest.removeprefix(CALL_CLOSE), True
        return calls[0]


class _WholeReplyCalls:
    """Formats in which the reply is nothing but calls, and its start tells."""

    def __init__(self, names: set[str], otherwise: Parser) -> None:
        self._names = names
        self._otherwise = otherwise
        self._held: str | None = ""  # None once the reply is known to be something else

    def feed(self, text: str) -> list[Piece]:
        if self._held is None:
            return self._otherwise.feed(text)
        self._held += text
        if self._could_be_calls(self._held):
            return []
        text, self._held = self._held, None
        return self._otherwise.feed(text)

    def finish(self) -> list[Piece]:
        calls: list[Piece] = [*self._calls(self._held or "")]
        return calls or self._otherwise.feed(self._held or "") + self._otherwise.finish()

    def _could_be_calls(self, text: str) -> bool:
        raise NotImplementedError

    def _calls(self, text: str) -> list[Call]:
        raise NotImplementedError


class BareCalls(_WholeReplyCalls):
    """Llama 3: {"name": ..., "parameters": ...}, perhaps after <|python_tag|>."""

    _TAG = "<|python_tag|>"

    def _could_be_calls(self, text: str) -> bool:
        text = text.lstrip()
        return self._TAG.startswith(text) or text.removeprefix(self._TAG).lstrip()[:1] in ("", "{")

    def _calls(self, text: str) -> list[Call]:
        calls, rest = _leading_calls(text.lstrip().removeprefix(self._TAG), self._names)
        return [] if rest.strip() else calls


class NamedCalls(_WholeReplyCalls):
    """GLM-4: the function's name, a line break, and its arguments. Plain replies have no name."""

    def feed(self, text: str) -> list[Piece]:
        return super().feed(text.lstrip("\n") if self._held == "" else text)

    def _could_be_calls(self, text: str) -> bool:
        return any(f"{name}\n".startswith(text[: len(name) + 1]) for name in self._names)

    def _calls(self, text: str) -> list[Call]:
        name, _, arguments = text.partition("\n")
        try:
            call = as_call({"name": name, "arguments": json.loads(arguments)}, self._names)
        except ValueError:
            return []
        return [call] if call else []


def _leading_calls(text: str, names: set[str], most: int | None = None) -> tuple[list[Call], str]:
    """The calls that `text` starts with, and what follows them."""
    calls: list[Call] = []
    while len(calls) != most:
        start = text.lstrip(" \t\r\n;,")
        try:
            value, end = json.JSONDecoder().raw_decode(start)
        except (ValueError, RecursionError):
            break
        if not (call := as_call(value, names)):
            break
        calls.append(call)
        text = start[end:]
    return calls, text


def as_call(value: object, names: set[str] | None) -> Call | None:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return None
    if names is not None and name not in names:
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return Call(name, arguments.encode(errors="backslashreplace").decode())
