"""A chat reply, split into reasoning, content and calls by the model's own style."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import regex

from worker.tool_calls.call_reader import CallReader
from worker.tool_calls.deltas import Delta, ReasoningDelta
from worker.tool_calls.format import ReplyFormat, is_marked, pattern
from worker.tool_calls.schemas import Schema
from worker.tool_calls.text_stream import SPACE, Pattern, Step, Text, all_but
from worker.tool_calls.toolset import Toolset

_SPACES = " \t\r\n"


@dataclass(frozen=True)
class ParserOptions:
    """What one request adds to a style."""

    functions: Mapping[str, Schema] = field(default_factory=dict)
    strict: Mapping[str, Callable[[Schema], bool]] = field(default_factory=dict)
    thinking: bool = False  # the prompt has opened a thought
    may_think: bool = True
    continues: bool = False
    bound: bool = False  # by a grammar: the reply is either calls or an answer, to the letter
    verbatim: bool = False  # even the answer's first spaces are the grammar's
    withheld: frozenset[str] = frozenset()  # tools that `tool_choice` has ruled out


class ReplyParser:
    def __init__(self, style: ReplyFormat, reading: ParserOptions) -> None:
        self._style, self._reading = style, reading
        self._text, self._pieces = Text(), list[Delta]()
        tools = Toolset(reading.functions, reading.strict, reading.withheld)
        self._calls = CallReader(self._text, style.calls, tools, reading.bound, self._emit)
        self._cut = False
        self._reader = self._reply()

    def feed(self, text: str) -> list[Delta]:
        self._text.add(text)
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, cut: bool = False) -> list[Delta]:
        self._text.ended, self._cut = True, cut
        return self.feed("")

    def _emit(self, piece: Delta) -> None:
        last = self._pieces[-1] if self._pieces else None
        if isinstance(piece, str) and isinstance(last, str) and type(last) is type(piece):
            self._pieces[-1] = type(piece)(last + piece)
        elif piece:
            self._pieces.append(piece)

    def _reply(self) -> Step[None]:
        text, reading, thoughts = self._text, self._reading, self._style.thoughts
        thought = reading.thinking
        if reading.may_think and (yield from text.take(pattern(thoughts.open))):
            thought = True
        if thought:
            yield from self._thought()
        elif thoughts.known and not reading.bound:  # so some models say that they will not think
            thought = bool((yield from text.take(pattern(thoughts.close))))
        if thought and not reading.verbatim:
            yield from text.take(SPACE)
        called = bool(reading.functions) and (yield from self._calls.read(at_start=True))
        if not called and (thought or not reading.continues):
            yield from self._open_answer()
        yield from self._content(called)

    def _thought(self) -> Step[None]:
        """A call in a thought is only a draft, unless the model ends with the thought open."""
        text, close = self._text, self._style.thoughts.close
        heads = [h for h in self._style.calls.heads if is_marked(h) and self._reading.functions]
        plain = all_but(_SPACES + "".join(piece.lstrip()[0] for piece in (close, *heads)))
        if not self._reading.continues:
            yield from text.take(SPACE)
        while not (yield from text.take(pattern(close))):
            for head in heads:
                if (yield from text.peek(pattern(head))):
                    if not (yield from self._closes(close)) and not self._cut:
                        return
                    heads = []
                    break
            if not (some := (yield from self._some(plain))):
                return
            self._emit(ReasoningDelta(some))

    def _closes(self, close: str) -> Step[bool]:
        text, plain = self._text, all_but(close.lstrip()[0])
        text.mark = back = text.at
        while not (closed := (yield from text.take(pattern(close)))):
            if not ((yield from text.run(plain)) or (yield from text.run())):
                break
        text.mark, text.at = None, back
        return closed is not None

    def _open_answer(self) -> Step[None]:
        opening = self._style.answer_open
        if opening.strip():
            if (yield from self._text.take(pattern(opening))) and not self._reading.verbatim:
                yield from self._text.take(SPACE)
        elif opening and not self._reading.verbatim:
            yield from self._text.take(regex.compile(regex.escape(opening)))

    def _content(self, called: bool) -> Step[None]:
        """Space around calls is not content."""
        text, reading, close = self._text, self._reading, self._style.answer_close.strip()
        looks = bool(reading.functions) and not reading.bound
        stops = self._calls.first_characters * looks + close[:1]
        plain = all_but(stops and stops + _SPACES)
        while True:
            if called:
                yield from text.take(SPACE)
            if looks and (yield from self._calls.read(at_start=False)):
                called = True
            elif close and (yield from text.take(pattern(close))):
                continue
            elif some := (yield from self._some(plain)):
                self._emit(some)
                called = False
            else:
                return

    def _some(self, plain: Pattern) -> Step[str]:
        """At least a character, if there is one. Spaces go together: no marker follows them."""
        text = self._text
        if some := (yield from text.run(plain)):
            return some
        return (yield from text.require(SPACE))[0] or (yield from text.run())
