"""A `TextStream` lets a recursive-descent parser read text that is still arriving.

Every parser in this package is a generator, whose return type is `Parsing[T]`. It reads like an
ordinary parser, except that each call of another parser is written with `yield from`:

    def read_pair(stream: TextStream) -> Parsing[tuple[str, str]]:
        key = yield from stream.require(WORD)
        yield from stream.require(COLON)
        value = yield from stream.require(WORD)
        return key[0], value[0]

A bare `yield` means "wait for more text", and only `TextStream` contains one. It suspends the
whole chain of generators, so their local variables are the parser's state between two tokens.
The driver calls `append` with each token's text, and then `next` on the outermost generator.
Nothing is ever yielded: results are returned, or passed to a callback if they must be streamed.

The stream waits whenever more text could change a match. With "ab" buffered, `take(WORD)` waits,
because the word may go on. It returns when ":" arrives, or when the stream ends. A parser's result
therefore cannot depend on where the token boundaries fall.

To try an alternative, a parser calls `checkpoint`, and afterwards either `commit` or `rewind`.
"""

from collections.abc import Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Parsing = Generator[None, None, T]
# The `regex` package has partial matches, which `re` lacks.
Pattern = regex.Pattern[str]
Match = regex.Match[str]

WHITESPACE = regex.compile(r"\s*")
_ANY_CHARACTER = regex.compile(r".", regex.DOTALL)
_ANY_TEXT = regex.compile(r".*", regex.DOTALL)


class MalformedError(Exception):
    """The text does not have the syntax that a parser requires."""


class TextStream:
    """A text stream is a growing buffer with a read position."""

    def __init__(self, complete_text: str | None = None) -> None:
        """Start an empty stream, or one that holds `complete_text` and has already ended."""
        self.ended = complete_text is not None
        self.position = 0  # This counts characters from the start of the stream.
        self._buffer = complete_text or ""
        self._buffer_start = 0  # The text before this position has been discarded.
        self._checkpoint: int | None = None

    def append(self, text: str) -> None:
        """Add text, and discard the text that no parser can return to."""
        keep_from = self.position if self._checkpoint is None else self._checkpoint
        self._buffer = self._buffer[keep_from - self._buffer_start :] + text
        self._buffer_start = keep_from

    def checkpoint(self) -> None:
        """Remember the position for `rewind`. This replaces any earlier checkpoint."""
        self._checkpoint = self.position

    def commit(self) -> None:
        """Forget the checkpoint, if there is one."""
        self._checkpoint = None

    def rewind(self) -> None:
        """Return to the checkpoint, and forget it."""
        assert self._checkpoint is not None
        self.position = self._checkpoint
        self._checkpoint = None

    @property
    def can_rewind(self) -> bool:
        return self._checkpoint is not None

    def take(self, pattern: Pattern, *, allow_truncated: bool = False) -> Parsing[Match | None]:
        """Consume and return a match at the position, or return None and consume nothing.

        With `allow_truncated`, the pattern also matches if the stream ends in the middle of it.
        """
        while True:
            partial = allow_truncated or not self.ended
            match = pattern.match(self._buffer, self.position - self._buffer_start, partial=partial)
            if match is None:
                return None
            # A match that reaches the end of the buffer may yet grow, or fail.
            if self.ended or match.end() < len(self._buffer):
                self.position = self._buffer_start + match.end()
                return match
            yield

    def peek(self, pattern: Pattern, *, allow_truncated: bool = False) -> Parsing[bool]:
        """Return True if `take` would match, and consume nothing."""
        match = yield from self.take(pattern, allow_truncated=allow_truncated)
        if match is None:
            return False
        self.position -= len(match[0])
        return True

    def require(self, pattern: Pattern) -> Parsing[Match]:
        """Consume and return a match, or raise MalformedError."""
        match = yield from self.take(pattern)
        if match is None:
            raise MalformedError
        return match

    def take_available(self, pattern: Pattern) -> Parsing[str]:
        """Consume what the pattern matches of the text so far, even if more could follow.

        This waits only for a first character, so plain text streams without delay.
        """
        while self.position == self._buffer_start + len(self._buffer) and not self.ended:
            yield
        match = pattern.match(self._buffer, self.position - self._buffer_start)
        if match is None:
            return ""
        self.position += len(match[0])
        return match[0]

    def take_character(self) -> Parsing[str]:
        """Consume one character. Return "" at the end of the stream."""
        return self.take_available(_ANY_CHARACTER)

    def take_chunk(self, plain_text: Pattern) -> Parsing[str]:
        """Consume a run of `plain_text`, or else one character. Return "" only at the end."""
        chunk = yield from self.take_available(plain_text)
        if chunk:
            return chunk
        return (yield from self.take_character())


def text_without(characters: str) -> Pattern:
    """Return a pattern for a run of text, possibly empty, that has none of these characters."""
    if not characters:
        return _ANY_TEXT
    escaped = regex.escape(characters, special_only=False)
    return regex.compile(f"[^{escaped}]*")


def run_to_completion(parsing: Parsing[T]) -> T:
    """Return the result of a parser whose stream has ended, so that it never has to wait."""
    try:
        next(parsing)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("it waits for text that has ended")
