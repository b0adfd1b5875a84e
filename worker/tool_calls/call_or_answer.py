"""Typed output beside tools: the model's unmasked logits choose between a call and an answer.

One mask over both would ban prose, and leave a call that the model hardly wanted as the best of
what remains. So while a call is possible, a token is first drawn with no mask. If it leads neither
to a call nor to the answer, the model wanted prose, and the token is drawn again for the answer.

The format adds nothing to the prompt either, since showing a model the schema sways that choice.
"""

import regex

from worker.sampling.constraint import Constraint
from worker.sampling.params import Mask
from worker.structured.grammar import GrammarConstraint
from worker.tokenizer import Tokenizer
from worker.tool_calls.format import (
    NAME,
    ReplyFormat,
    ToolCallFormat,
    atoms,
    expression,
    is_marked,
    is_tag,
)
from worker.tool_calls.reasoning_tracker import ReasoningTracker
from worker.tool_calls.text_stream import Pattern

_RECENT = 600  # bytes that the start of a call is looked for in


def call_starts(calls: ToolCallFormat, style: ReplyFormat) -> Pattern:
    """Match the text that shows that a call has begun: its first tag, or else its whole head."""
    heads = [calls.head, *calls.other_heads]
    if calls.next and calls.next.startswith(calls.last):
        heads.append(calls.next.removeprefix(calls.last))
    shared = {*atoms(style.answer_open), *atoms(style.thoughts.open), *atoms(style.thoughts.close)}
    starts = []
    for head in heads:
        parts = atoms(head)
        own_tags = [part for part in parts if is_tag(part) and part not in shared]
        if own_tags:
            starts.append(expression("".join(parts[: parts.index(own_tags[0]) + 1])))
        elif NAME in head and is_marked(head):
            starts.append(expression(head))
        elif NAME in head:
            starts.append(expression(head) + r"\s*[{(]")
    return regex.compile("|".join(starts))


class CallOrAnswer(Constraint):
    """Follows the grammar of calls and that of the answer, until the model has chosen one.

    A call's marker may take several tokens, whose first ones could also start prose. Those tokens
    are tentative. If the model then turns away, the answer goes on from where it was before them.
    The same choice comes again after each call that another may follow, with `end` as the answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        starts: Pattern,
        thought: ReasoningTracker,
        calls: GrammarConstraint,
        answer: GrammarConstraint,
        end: GrammarConstraint,
    ) -> None:
        """Both `calls` and `answer` begin with any thought. `end` allows only the end of text."""
        self._tokenizer = tokenizer
        self._starts = starts
        self._thought = thought
        self._calls = calls.copy()
        self._answer = answer.copy()
        self._end = end
        self._chosen: GrammarConstraint | None = None
        self._tentative = False
        self._recent = b""

    def allowed(self) -> Mask:
        return (self._chosen or self._answer).allowed()

    def kept(self) -> Mask | None:
        # The token that ends a thought's closing marker may also begin a call.
        if self._chosen or (self._thought.thinking and self._thought.at_clean_break):
            return None
        if self._tentative:
            return self._calls.allowed()
        return self._calls.allowed() | self._answer.allowed()

    def forced(self) -> list[int]:
        return self._chosen.forced() if self._chosen else []

    def advance(self, token_id: int, redrawn: bool = False) -> None:
        if self._chosen:
            self._chosen.advance(token_id)
        elif redrawn or not self._calls.try_advance(token_id):
            self._choose(self._answer)
            self._answer.advance(token_id)
        else:
            self._advance_towards_a_call(token_id)
        if self._chosen is self._calls and self._calls.satisfied and not self._calls.complete:
            self._answer = self._end.copy()
            self._chosen = None

    @property
    def tentative(self) -> bool:
        return self._tentative

    @property
    def complete(self) -> bool:
        return (self._chosen or self._calls).complete

    def _advance_towards_a_call(self, token_id: int) -> None:
        self._tentative = self._tentative or not self._answer.try_advance(token_id)
        text = self._tokenizer.token_bytes(token_id)
        self._thought.feed(text)
        if self._thought.thinking:
            self._recent = b""
            return
        self._recent = (self._recent + text)[-_RECENT:]
        if self._starts.search(self._recent.decode(errors="replace")):
            self._choose(self._calls)

    def _choose(self, grammar: GrammarConstraint) -> None:
        self._chosen = grammar
        self._tentative = False
        self._recent = b""
