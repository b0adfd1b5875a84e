"""Constraints that leave a reply free until it reaches some point."""

from collections.abc import Callable, Mapping

import numpy as np
import regex

from worker.engine.job import Constraint, Mask
from worker.errors import GenerationError
from worker.intake.codec import Codec
from worker.intake.grammar import GrammarConstraint
from worker.replies.shapes import Style, Thoughts, expression, is_marked, spellings
from worker.replies.text import Pattern

_RECENT = 600  # bytes that a marker is looked for in


def call_heads(style: Style) -> Pattern:
    """Whatever the parser takes for the start of a call's arguments. `later` is only after one."""
    calls, start = style.calls, rf"(?:\A|{expression(style.thoughts.close)})\s*"
    each = [start * (not is_marked(head)) + expression(head) for head in calls.heads]
    closed = regex.escape(calls.pairs.brackets[1:] if calls.pairs else "")
    following = spellings(calls.next) if calls.next else []
    each += [rf"(?P<later>{closed})\s*{expression(head)}" for head in following]
    return regex.compile("|".join(each))


class StrictCalls:
    """Once a call to a strict function has begun, its grammar binds until the call ends."""

    complete = False

    def __init__(
        self, codec: Codec, heads: Pattern, grammars: Mapping[str, GrammarConstraint | None]
    ) -> None:
        """`grammars` has every function's name."""
        self._codec, self._heads, self._grammars = codec, heads, grammars
        self._bound: GrammarConstraint | None = None
        self._called = False
        self._recent, self._seen = b"", 0  # bytes of it that have been dealt with

    def allowed(self) -> Mask | None:
        return self._bound.allowed() if self._bound else None

    def forced(self) -> list[int]:
        return self._bound.forced() if self._bound else []

    def advance(self, token_id: int) -> None:
        self._recent += self._codec.token_bytes(token_id)
        if (excess := len(self._recent) - _RECENT) > _RECENT:
            self._recent, self._seen = b"\0" + self._recent[excess + 1 :], self._seen - excess
        if self._bound:
            self._bound.advance(token_id)
            self._seen = len(self._recent)
        else:
            self._look()
        if self._bound and self._bound.satisfied:
            self._bound = None

    def _look(self) -> None:
        text = self._recent.decode(errors="surrogateescape")  # a token may end within a character
        for match in self._heads.finditer(text, overlapped=True):
            rest, name = text[match.end() :].encode(errors="surrogateescape"), match["name"]
            if match.groupdict().get("later") is not None and not self._called:
                continue
            self._called = self._called or name in self._grammars
            is_new = len(self._recent) - len(rest) > self._seen
            at_end = not rest and match.end("name") == match.end()
            may_grow = at_end and any(n != name and n.startswith(name) for n in self._grammars)
            if is_new and not may_grow and (grammar := self._grammars.get(name)):
                self._bound, self._seen = grammar.copy(), len(self._recent)
                if self._bound.follows(rest):
                    return
                if not rest.lstrip()[:1].isalnum():  # else it is prose, and no call
                    raise GenerationError(f"The model began a call that {name}'s schema forbids.")
                self._bound = None


class ThoughtBudget:
    """Closes a thought that has run for so many tokens. Any other constraint still holds."""

    def __init__(
        self,
        codec: Codec,
        thoughts: Thoughts,
        tokens: int,
        opened: bool,
        inner: Callable[[], Constraint] | None,
    ) -> None:
        self._codec, self._left, self._inner = codec, tokens, inner() if inner else None
        self._open, self._close = thoughts.open.strip().encode(), thoughts.close.strip().encode()
        self._closing = codec.encode_continuation(thoughts.close.strip())
        self._recent, self._opened = b"", opened

    def allowed(self) -> Mask | None:
        if not (self._opened and self._closing and self._left <= 0):
            return self._inner.allowed() if self._inner else None
        mask = np.zeros(-(-self._codec.vocabulary // 32), np.uint32)
        mask[self._closing[0] // 32] = 1 << self._closing[0] % 32
        return mask.view(np.int32)

    def forced(self) -> list[int]:
        return self._inner.forced() if self._inner else []

    def advance(self, token_id: int) -> None:
        if self._inner:
            self._inner.advance(token_id)
        self._recent = (self._recent + self._codec.token_bytes(token_id))[-_RECENT:]
        if self._opened and self._left <= 0:
            self._closing = self._closing[1:]
        self._left -= self._opened
        self._opened = self._opened or self._recent.lstrip().startswith(self._open)
        if self._close in self._recent:
            self._closing = []

    @property
    def complete(self) -> bool:
        return self._inner is not None and self._inner.complete
