"""These constraints leave a reply free until it starts a strict call or has reasoned too long."""

import math
from collections.abc import Mapping

import numpy as np
import regex

from worker.errors import GenerationError
from worker.sampling.constraint import Constraint
from worker.sampling.metadata import is_allowed
from worker.sampling.params import TokenMask
from worker.structured.grammar import GrammarConstraint
from worker.tokenizer import Tokenizer
from worker.tool_calls.format import ReplyFormat
from worker.tool_calls.markup import is_distinctive, markup_regex
from worker.tool_calls.reasoning_tracker import ReasoningTracker
from worker.tool_calls.text_stream import Match, Pattern

_WINDOW_BYTES = 600  # A header is looked for in at least this much of the latest text.
_MAX_OVERRUN_TOKENS = 16  # Reasoning may pass its budget by this much, to reach a clean break.
_MASK_WORD_BITS = 32


def call_header_pattern(reply_format: ReplyFormat) -> Pattern:
    """Return a pattern for every header that the parser takes for the start of a call.

    The group `name` is the function's name. The group `indistinct` takes part in a match of a
    header that could be prose, and `later` in a match of one that only follows another call.
    """
    call_format = reply_format.tool_calls
    reasoning_close = markup_regex(reply_format.reasoning.close)
    answer_start = rf"(?P<indistinct>\A|{reasoning_close})\s*"
    regexes = []
    for header in call_format.accepted_headers:
        if is_distinctive(header):
            regexes.append(markup_regex(header))
        else:
            regexes.append(answer_start + markup_regex(header))

    closing_bracket = ""
    if call_format.tagged_arguments:
        closing_bracket = regex.escape(call_format.tagged_arguments.brackets[1:])
    for header in call_format.accepted_next_headers:
        regexes.append(rf"(?P<later>{closing_bracket})\s*{markup_regex(header)}")
    return regex.compile("|".join(regexes))


class StrictCallTrigger(Constraint):
    """This applies a strict function's grammar from the header of a call to the call's end."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        headers: Pattern,
        grammars: Mapping[str, GrammarConstraint | None],
    ) -> None:
        """Start to watch. `grammars` has every function, with None for one that is not strict."""
        self._tokenizer = tokenizer
        self._headers = headers
        self._grammars = grammars
        self._active_grammar: GrammarConstraint | None = None
        self._has_seen_call = False
        self._recent = b""
        self._handled_bytes = 0  # A header that ends within this much of `_recent` is not new.

    def allowed(self) -> TokenMask | None:
        if self._active_grammar is None:
            return None
        return self._active_grammar.allowed()

    def forced(self) -> list[int]:
        if self._active_grammar is None:
            return []
        return self._active_grammar.forced()

    @property
    def is_in_call(self) -> bool:
        return self._active_grammar is not None

    def advance(self, token_id: int, was_resampled: bool = False) -> None:
        self._recent += self._tokenizer.token_bytes(token_id)
        if len(self._recent) > 2 * _WINDOW_BYTES:
            self._trim_window()
        if self._active_grammar:
            self._active_grammar.advance(token_id)
            self._handled_bytes = len(self._recent)
        else:
            self._look_for_header()
        if self._active_grammar and self._active_grammar.is_accepting:
            self._active_grammar = None

    def _trim_window(self) -> None:
        dropped = len(self._recent) - _WINDOW_BYTES
        # A NUL replaces the first byte, so that the window's start is not taken for the reply's.
        self._recent = b"\0" + self._recent[dropped + 1 :]
        self._handled_bytes -= dropped

    def _look_for_header(self) -> None:
        """Activate a function's grammar if the latest text holds a new header for it."""
        # A token may end within a character.
        text = self._recent.decode(errors="surrogateescape")
        for match in self._headers.finditer(text, overlapped=True):
            groups = match.groupdict()
            if groups.get("later") is not None and not self._has_seen_call:
                continue
            name = match["name"]
            after_header = text[match.end() :].encode(errors="surrogateescape")
            could_be_prose = groups.get("indistinct") is not None
            if not could_be_prose or name in self._grammars or after_header.startswith(b"("):
                self._has_seen_call = True

            is_new = len(self._recent) - len(after_header) > self._handled_bytes
            grammar = self._grammars.get(name)
            if not is_new or grammar is None or self._name_may_grow(match, after_header):
                continue
            self._handled_bytes = len(self._recent)
            # The token that ended the header may also hold the start of the arguments.
            grammar = grammar.copy()
            if grammar.try_advance_text(after_header):
                self._active_grammar = grammar
                return
            is_prose = after_header.lstrip()[:1].isalnum()
            if not is_prose:
                raise GenerationError(f"The model began a call that {name}'s schema forbids.")

    def _name_may_grow(self, match: Match, after_header: bytes) -> bool:
        """Return True if the text ends in a name with which another function's name starts."""
        if after_header or match.end("name") != match.end():
            return False
        name = match["name"]
        return any(other != name and other.startswith(name) for other in self._grammars)


class ReasoningBudget(Constraint):
    """This forces reasoning to close after a number of tokens. The inner constraint still holds.

    The reasoning runs on while it is inside a character, its own closing marker, or a strict call.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        tracker: ReasoningTracker,
        close_ids: list[int],
        budget: int,
        inner: Constraint,
    ) -> None:
        """Start to count. `close_ids` are the tokens of the marker that closes reasoning."""
        self._tokenizer = tokenizer
        self._tracker = tracker
        self._close_ids = close_ids
        self._tokens_left = budget  # It is negative while the reasoning overruns.
        self._inner = inner
        self._close_ids_written = 0

    def allowed(self) -> TokenMask | None:
        inner_mask = self._inner.allowed()
        due_token = self._due_token()
        if due_token is None:
            return inner_mask
        if inner_mask is not None and not is_allowed(inner_mask, due_token):
            return inner_mask
        return _mask_of_one_token(due_token, self._tokenizer.vocab_size)

    def accepted_unmasked(self) -> TokenMask | None:
        if self._due_token() is not None:
            return None
        return self._inner.accepted_unmasked()

    def forced(self) -> list[int]:
        return self._inner.forced()

    def advance(self, token_id: int, was_resampled: bool = False) -> None:
        if token_id == self._due_token():
            self._close_ids_written += 1
        else:
            self._close_ids_written = 0
        if self._tracker.in_reasoning:
            self._tokens_left -= 1
        self._tracker.feed(self._tokenizer.token_bytes(token_id))
        self._inner.advance(token_id, was_resampled)

    @property
    def holds_back_text(self) -> bool:
        return self._inner.holds_back_text

    @property
    def complete(self) -> bool:
        return self._inner.complete

    def _due_token(self) -> int | None:
        """Return the token of the closing marker that should come next, if one should."""
        if self._tokens_left > 0 or not self._tracker.in_reasoning:
            return None
        if self._close_ids_written == len(self._close_ids):
            return None
        if self._close_ids_written == 0 and not self._may_interrupt():
            return None
        return self._close_ids[self._close_ids_written]

    def _may_interrupt(self) -> bool:
        if isinstance(self._inner, StrictCallTrigger) and self._inner.is_in_call:
            return False
        overrun = -self._tokens_left
        return self._tracker.at_clean_break or overrun >= _MAX_OVERRUN_TOKENS


def _mask_of_one_token(token_id: int, vocab_size: int) -> TokenMask:
    words = np.zeros(math.ceil(vocab_size / _MASK_WORD_BITS), np.uint32)
    word_index, bit = divmod(token_id, _MASK_WORD_BITS)
    words[word_index] = 1 << bit
    return words.view(np.int32)
