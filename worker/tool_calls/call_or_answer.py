"""The unmasked logits choose between a call and an answer, if a request has tools and a format.

One mask over both would ban prose, and leave a call that the model hardly wanted as the best of
what remains. So while a call is possible, a token is first sampled with no mask. If it leads
neither to a call nor to the answer, the model wanted prose, and it is resampled for the answer.

The output format adds nothing to the prompt either, since the schema would sway that choice.
"""

import regex

from worker.sampling.constraint import Constraint
from worker.sampling.params import TokenMask
from worker.structured.grammar import GrammarConstraint
from worker.tokenizer import Tokenizer
from worker.tool_calls.format import ReplyFormat, ToolCallFormat
from worker.tool_calls.markup import NAME, is_distinctive, is_tag, markup_regex, split_atoms
from worker.tool_calls.reasoning_tracker import ReasoningTracker
from worker.tool_calls.text_stream import Pattern

_WINDOW_BYTES = 600  # The start of a call is looked for in this much of the latest text.
_ARGUMENTS_BRACKET = r"\s*[{(]"


def call_start_pattern(call_format: ToolCallFormat, reply_format: ReplyFormat) -> Pattern:
    """Return a pattern for the text after which a reply can only be a call."""
    headers = [call_format.header, *call_format.other_headers]
    next_header = call_format.next_header
    if next_header and next_header.startswith(call_format.footer):
        headers.append(next_header.removeprefix(call_format.footer))

    reasoning = reply_format.reasoning
    atoms_outside_calls: set[str] = set()
    for markup in (reply_format.answer_open, reasoning.open, reasoning.close):
        atoms_outside_calls.update(split_atoms(markup))

    regexes = []
    for header in headers:
        if source := _decisive_start_regex(header, atoms_outside_calls):
            regexes.append(source)
    return regex.compile("|".join(regexes))


def _decisive_start_regex(header: str, atoms_outside_calls: set[str]) -> str | None:
    """Return a regex for a header up to its first tag that only calls use, or else all of it."""
    atoms = split_atoms(header)
    for index, atom in enumerate(atoms):
        if is_tag(atom) and atom not in atoms_outside_calls:
            return markup_regex("".join(atoms[: index + 1]))
    if NAME not in header:
        return None
    if is_distinctive(header):
        return markup_regex(header)
    return markup_regex(header) + _ARGUMENTS_BRACKET


class CallOrAnswer(Constraint):
    """This follows the grammar of calls and that of the answer, until the model has chosen one.

    A call's marker may take several tokens, whose first ones could also start prose. Those tokens
    are tentative. If the model then turns away, the answer goes on from where it was before them.
    The same choice comes again after each call that another may follow, with `end` as the answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        call_start: Pattern,
        tracker: ReasoningTracker,
        calls: GrammarConstraint,
        answer: GrammarConstraint,
        end: GrammarConstraint,
    ) -> None:
        """Copy the grammars. Both start with any reasoning. `end` allows only the end of text."""
        self._tokenizer = tokenizer
        self._call_start = call_start
        self._tracker = tracker
        self._calls = calls.copy()
        self._answer = answer.copy()
        self._end = end
        self._chosen: GrammarConstraint | None = None
        self._tentative = False
        self._recent = b""

    def allowed(self) -> TokenMask:
        return (self._chosen or self._answer).allowed()

    def accepted_unmasked(self) -> TokenMask | None:
        if self._chosen:
            return None
        # There is no choice within reasoning, but the token that completes its closing marker may
        # also begin a call.
        if self._tracker.in_reasoning and self._tracker.at_clean_break:
            return None
        if self._tentative:
            return self._calls.allowed()
        return self._calls.allowed() | self._answer.allowed()

    def forced(self) -> list[int]:
        if self._chosen is None:
            return []
        return self._chosen.forced()

    def advance(self, token_id: int, was_resampled: bool = False) -> None:
        if self._chosen:
            self._chosen.advance(token_id)
        elif not was_resampled and self._calls.try_advance(token_id):
            self._advance_toward_call(token_id)
        else:
            self._choose(self._answer)
            self._answer.advance(token_id)

        if self._chosen is self._calls and self._calls.is_accepting and not self._calls.complete:
            # A call has ended, so the model chooses between another call and the end of the reply.
            self._answer = self._end.copy()
            self._chosen = None

    @property
    def holds_back_text(self) -> bool:
        return self._tentative

    @property
    def complete(self) -> bool:
        return (self._chosen or self._calls).complete

    def _advance_toward_call(self, token_id: int) -> None:
        """Record a token that the calls' grammar has taken, and see whether it settles the call."""
        if not self._tentative:
            fits_answer = self._answer.try_advance(token_id)
            self._tentative = not fits_answer
        token_bytes = self._tokenizer.token_bytes(token_id)
        self._tracker.feed(token_bytes)
        if self._tracker.in_reasoning:
            self._recent = b""
            return
        self._recent = (self._recent + token_bytes)[-_WINDOW_BYTES:]
        if self._call_start.search(self._recent.decode(errors="replace")):
            self._choose(self._calls)

    def _choose(self, grammar: GrammarConstraint) -> None:
        self._chosen = grammar
        self._tentative = False
        self._recent = b""
