"""Text that is read while it is still arriving.

A reader is a generator that yields when it must wait for more. It decides nothing until the text
has settled the matter, so its result cannot depend on where the text was split.
"""

from collections.abc import Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Step = Generator[None, None, T]
Pattern = regex.Pattern[str]
Match = regex.Match[str]

SPACE = regex.compile(r"\s*")
_CHARACTER = regex.compile(r".", regex.DOTALL)


class MalformedError(Exception):
    pass


class Text:
    def __init__(self, whole: str | None = None) -> None:
        self._buffer, self._dropped = whole or "", 0
        self.ended = whole is not None
        self.at = 0
        self.mark: int | None = None  # where a reader may go back to

    def add(self, more: str) -> None:
        needed = self.at if self.mark is None else self.mark
        self._buffer, self._dropped = self._buffer[needed - self._dropped :] + more, needed

    def take(self, pattern: Pattern, or_its_start: bool = False) -> Step[Match | None]:
        """With `or_its_start`, the text may end in the middle of it."""
        while True:
            partial = or_its_start or not self.ended
            match = pattern.match(self._buffer, self.at - self._dropped, partial=partial)
            if match is None:
                return None
            if self.ended or match.end() < len(self._buffer):
                self.at = match.end() + self._dropped
                return match
            yield

    def peek(self, pattern: Pattern, or_its_start: bool = False) -> Step[bool]:
        match = yield from self.take(pattern, or_its_start)
        self.at -= len(match[0]) if match else 0
        return match is not None

    def require(self, pattern: Pattern) -> Step[Match]:
        if (match := (yield from self.take(pattern))) is None:
            raise MalformedError
        return match

    def run(self, pattern: Pattern = _CHARACTER) -> Step[str]:
        """What the pattern matches of the text that has come. Empty at the end."""
        while self.at == self._dropped + len(self._buffer) and not self.ended:
            yield
        match = pattern.match(self._buffer, self.at - self._dropped)
        self.at += len(match[0]) if match else 0
        return match[0] if match else ""


def all_but(characters: str) -> Pattern:
    return regex.compile(
        f"[^{regex.escape(characters, special_only=False)}]*" if characters else "(?s).*"
    )


def finished(step: Step[T]) -> T:
    """Of a reader whose text has ended."""
    try:
        next(step)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("it waits for text that has ended")
