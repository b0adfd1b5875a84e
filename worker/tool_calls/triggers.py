"""Constraints that leave a reply free until it reaches some point."""

from collections.abc import Mapping

import numpy as np
import regex

from worker.errors import GenerationError
from worker.sampling.constraint import Constraint
from worker.sampling.metadata import is_allowed
from worker.sampling.params import Mask
from worker.structured.grammar import GrammarConstraint
from worker.tokenizer import Tokenizer
from worker.tool_calls.format import ReplyFormat, expression, is_marked, spellings
from worker.tool_calls.reasoning_tracker import ReasoningTracker
from worker.tool_calls.text_stream import Pattern

_RECENT = 600  # bytes that a marker is looked for in
_LONGEST_OVERRUN = 16  # tokens by which a thought may pass its budget to reach a clean break


def call_heads(style: ReplyFormat) -> Pattern:
    """Whatever the parser takes for the start of a call's arguments. `later` is only after one."""
    calls, start = style.calls, rf"(?P<unmarked>\A|{expression(style.thoughts.close)})\s*"
    each = [start * (not is_marked(head)) + expression(head) for head in calls.heads]
    closed = regex.escape(calls.pairs.brackets[1:] if calls.pairs else "")
    following = spellings(calls.next) if calls.next else []
    each += [rf"(?P<later>{closed})\s*{expression(head)}" for head in following]
    return regex.compile("|".join(each))


class StrictCallTrigger(Constraint):
    """Once a call to a strict function has begun, its grammar binds until the call ends."""

    def __init__(
        self, tokenizer: Tokenizer, heads: Pattern, grammars: Mapping[str, GrammarConstraint | None]
    ) -> None:
        """`grammars` has every function's name."""
        self._tokenizer, self._heads, self._grammars = tokenizer, heads, grammars
        self._bound: GrammarConstraint | None = None
        self._called = False
        self._recent, self._seen = b"", 0  # bytes of it that have been dealt with

    def allowed(self) -> Mask | None:
        return self._bound.allowed() if self._bound else None

    def forced(self) -> list[int]:
        return self._bound.forced() if self._bound else []

    @property
    def is_in_call(self) -> bool:
        return self._bound is not None

    def advance(self, token_id: int, redrawn: bool = False) -> None:
        self._recent += self._tokenizer.token_bytes(token_id)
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
            is_marked_head = match.groupdict().get("unmarked") is None
            if is_marked_head or name in self._grammars or rest.startswith(b"("):
                self._called = True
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


class ReasoningBudget(Constraint):
    """Closes a thought that has run for so many tokens. Any other constraint still holds.

    The thought runs on while it is inside a character, its own closing marker, or a strict call.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        thought: ReasoningTracker,
        closing: list[int],
        tokens: int,
        inner: Constraint,
    ) -> None:
        """`closing` spells the marker that ends a thought."""
        self._tokenizer = tokenizer
        self._thought = thought
        self._closing = closing
        self._left = tokens
        self._inner = inner
        self._written = 0  # tokens of `closing`

    def allowed(self) -> Mask | None:
        allowed = self._inner.allowed()
        token = self._due_token()
        if token is None or (allowed is not None and not is_allowed(allowed, token)):
            return allowed
        mask = np.zeros(-(-self._tokenizer.vocab_size // 32), np.uint32)
        mask[token // 32] = 1 << token % 32
        return mask.view(np.int32)

    def kept(self) -> Mask | None:
        return self._inner.kept() if self._due_token() is None else None

    def forced(self) -> list[int]:
        return self._inner.forced()

    def advance(self, token_id: int, redrawn: bool = False) -> None:
        self._written = self._written + 1 if token_id == self._due_token() else 0
        if self._thought.thinking:
            self._left -= 1
        self._thought.feed(self._tokenizer.token_bytes(token_id))
        self._inner.advance(token_id, redrawn)

    @property
    def tentative(self) -> bool:
        return self._inner.tentative

    @property
    def complete(self) -> bool:
        return self._inner.complete

    def _due_token(self) -> int | None:
        """Return the token of the closing marker that should come next, if one should."""
        if self._left > 0 or not self._thought.thinking or self._written == len(self._closing):
            return None
        if not self._written:
            if isinstance(self._inner, StrictCallTrigger) and self._inner.is_in_call:
                return None
            if not self._thought.at_clean_break and -self._left < _LONGEST_OVERRUN:
                return None
        return self._closing[self._written]
