"""`ReplyParser` splits a streamed chat reply into reasoning, content and tool calls.

Its `_read` methods are generators that wait for more text, as `text_stream.py` explains.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import regex

from worker.tool_calls.call_reader import CallReader
from worker.tool_calls.deltas import Delta, ReasoningDelta
from worker.tool_calls.format import ReplyFormat
from worker.tool_calls.markup import is_distinctive, markup_pattern
from worker.tool_calls.schemas import Schema
from worker.tool_calls.text_stream import WHITESPACE, Parsing, Pattern, TextStream, text_without
from worker.tool_calls.toolset import ArgumentsCheck, Toolset

_WHITESPACE_CHARACTERS = " \t\r\n"


@dataclass(frozen=True)
class ParserOptions:
    """These options hold what the parser must know of one request."""

    # The functions, their checks and the withheld names are those of a `Toolset`.
    functions: Mapping[str, Schema] = field(default_factory=dict)
    strict_checks: Mapping[str, ArgumentsCheck] = field(default_factory=dict)
    starts_in_reasoning: bool = False  # The prompt has opened the reasoning.
    may_open_reasoning: bool = True
    continues_message: bool = False  # The reply continues a final assistant message.
    # A grammar constrains the whole reply, which is therefore either calls or an answer.
    is_constrained: bool = False
    verbatim: bool = False  # Even the answer's leading whitespace belongs to the grammar.
    withheld: frozenset[str] = frozenset()


class ReplyParser:
    """This parses one sequence's reply. Its output does not depend on how the text is split."""

    def __init__(self, reply_format: ReplyFormat, options: ParserOptions) -> None:
        self._format = reply_format
        self._options = options
        self._stream = TextStream()
        self._deltas: list[Delta] = []
        self._hit_token_limit = False
        self._call_reader = CallReader(
            self._stream,
            reply_format.tool_calls,
            Toolset(options.functions, options.strict_checks, options.withheld),
            self._emit,
            constrained=options.is_constrained,
        )
        self._parsing = self._read_reply()

    def feed(self, text: str) -> list[Delta]:
        """Take more text, and return the deltas that it settles."""
        self._stream.append(text)
        next(self._parsing, None)  # The parser runs until it has to wait again.
        deltas = self._deltas
        self._deltas = []
        return deltas

    def finish(self, hit_token_limit: bool = False) -> list[Delta]:
        """Return the remaining deltas."""
        self._stream.ended = True
        self._hit_token_limit = hit_token_limit
        return self.feed("")

    def _emit(self, delta: Delta) -> None:
        """Queue a delta, and merge it with the previous one if both are text of the same kind."""
        if self._deltas and isinstance(delta, str):
            previous = self._deltas[-1]
            if isinstance(previous, str) and type(previous) is type(delta):
                self._deltas[-1] = type(delta)(previous + delta)
                return
        if delta:
            self._deltas.append(delta)

    def _read_reply(self) -> Parsing[None]:
        options = self._options
        had_reasoning = yield from self._read_any_reasoning()
        if had_reasoning and not options.verbatim:
            yield from self._stream.take(WHITESPACE)

        had_calls = False
        if options.functions:
            had_calls = yield from self._call_reader.read_calls(at_reply_start=True)
        answer_is_already_open = options.continues_message and not had_reasoning
        if not had_calls and not answer_is_already_open:
            yield from self._skip_answer_open()
        yield from self._read_content(follows_call=had_calls)

    def _read_any_reasoning(self) -> Parsing[bool]:
        """Read the reasoning at the start of the reply. Return False if there is none."""
        reasoning = self._format.reasoning
        open_marker = None
        if self._options.may_open_reasoning:
            open_marker = yield from self._stream.take(markup_pattern(reasoning.open))
        if open_marker or self._options.starts_in_reasoning:
            yield from self._read_reasoning()
            return True
        if reasoning.in_template and not self._options.is_constrained:
            # Some models write only the closing marker, to say that they will not reason.
            close_marker = yield from self._stream.take(markup_pattern(reasoning.close))
            return close_marker is not None
        return False

    def _read_reasoning(self) -> Parsing[None]:
        """Read reasoning up to its closing marker, or up to a call that takes the marker's place.

        A call within reasoning is only a draft, unless the model ends its reply without closing
        the reasoning.
        """
        stream = self._stream
        close_marker = self._format.reasoning.close
        headers: list[str] = []
        if self._options.functions:
            headers = list(filter(is_distinctive, self._format.tool_calls.accepted_headers))
        marker_starts = "".join(markup.lstrip()[0] for markup in (close_marker, *headers))
        plain_text = text_without(_WHITESPACE_CHARACTERS + marker_starts)

        if not self._options.continues_message:
            yield from stream.take(WHITESPACE)
        while not (yield from stream.take(markup_pattern(close_marker))):
            if headers and (yield from self._peek_any(headers)):
                closes_later = yield from self._occurs_later(close_marker)
                if not closes_later and not self._hit_token_limit:
                    return
                headers = []  # Every further call in this reasoning is a draft too.
            chunk = yield from self._take_chunk(plain_text)
            if not chunk:
                return
            self._emit(ReasoningDelta(chunk))

    def _peek_any(self, markups: list[str]) -> Parsing[bool]:
        for markup in markups:
            if (yield from self._stream.peek(markup_pattern(markup))):
                return True
        return False

    def _occurs_later(self, marker: str) -> Parsing[bool]:
        """Return True if the marker occurs anywhere in the rest of the reply. Consume nothing."""
        stream = self._stream
        plain_text = text_without(marker.lstrip()[0])
        stream.checkpoint()
        while True:
            match = yield from stream.take(markup_pattern(marker))
            if match:
                break
            skipped = yield from stream.take_chunk(plain_text)
            if not skipped:
                break
        stream.rewind()
        return match is not None

    def _skip_answer_open(self) -> Parsing[None]:
        answer_open = self._format.answer_open
        if answer_open.strip():
            match = yield from self._stream.take(markup_pattern(answer_open))
            if match and not self._options.verbatim:
                yield from self._stream.take(WHITESPACE)
        elif answer_open and not self._options.verbatim:
            exact_whitespace = regex.compile(regex.escape(answer_open))
            yield from self._stream.take(exact_whitespace)

    def _read_content(self, *, follows_call: bool) -> Parsing[None]:
        """Read content and calls to the end of the reply. Whitespace around calls is dropped."""
        stream = self._stream
        answer_close = self._format.answer_close.strip()
        looks_for_calls = bool(self._options.functions) and not self._options.is_constrained
        stop_characters = answer_close[:1]
        if looks_for_calls:
            stop_characters += self._call_reader.first_characters
        if stop_characters:
            stop_characters += _WHITESPACE_CHARACTERS  # A marker takes the whitespace before it.
        plain_text = text_without(stop_characters)

        while True:
            if follows_call:
                yield from stream.take(WHITESPACE)
            if looks_for_calls and (yield from self._call_reader.read_calls(at_reply_start=False)):
                follows_call = True
                continue
            if answer_close and (yield from stream.take(markup_pattern(answer_close))):
                continue
            chunk = yield from self._take_chunk(plain_text)
            if not chunk:
                return
            self._emit(chunk)
            follows_call = False

    def _take_chunk(self, plain_text: Pattern) -> Parsing[str]:
        """Consume text at which no marker starts. Return "" only at the end of the reply."""
        chunk = yield from self._stream.take_available(plain_text)
        if chunk:
            return chunk
        # The caller found no marker after this whitespace, so all of it can be taken at once.
        whitespace = yield from self._stream.require(WHITESPACE)
        if whitespace[0]:
            return whitespace[0]
        return (yield from self._stream.take_character())
