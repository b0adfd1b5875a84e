"""Reasoning between think tags."""

from streaming.stops import partial_match
from worker.replies.pieces import Parser, Piece, Reasoning

_OPEN, _CLOSE = "<think>", "</think>"


def is_thinking(text: str) -> bool:
    return text.rfind(_OPEN) > text.rfind(_CLOSE)


class Thinking:
    """A leading <think> ... </think>, which the prompt may have opened."""

    def __init__(self, rest: Parser, opened: bool) -> None:
        self._rest = rest
        self._state = "thinking" if opened else "start"
        self._held = ""

    def feed(self, text: str) -> list[Piece]:
        text, self._held = self._held + text, ""
        pieces: list[Piece] = []
        if self._state == "start":
            if text.lstrip().startswith(_OPEN):
                self._state, text = "thinking", text.lstrip().removeprefix(_OPEN)
            elif _OPEN.startswith(text.lstrip()):
                self._held = text
                return []
            else:
                self._state = "answer"
        if self._state == "thinking":
            thought, closed, text = text.partition(_CLOSE)
            cut = len(thought) if closed else partial_match(thought, _CLOSE)
            pieces += [Reasoning(thought[:cut])] if cut else []
            self._held = thought[cut:]
            self._state = "gap" if closed else "thinking"
        if self._state == "gap" and (text := text.lstrip()):
            self._state = "answer"
        return pieces + self._rest.feed(text)

    def finish(self) -> list[Piece]:
        if self._state == "thinking":
            return [Reasoning(self._held)] if self._held else []
        return self._rest.feed(self._held) + self._rest.finish()
