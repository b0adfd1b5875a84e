"""A proposer drafts one sequence's next tokens, and learns how often its drafts are accepted.

A draft changes no output. Each token is still sampled from the served model's own logits, with its
own random number. When it equals the draft token, the logits after it have been computed already.
"""

from collections import deque
from typing import Literal, NamedTuple

from worker.sampling.constraint import Constraint

MAX_DRAFT_TOKENS = 16

# A draft token is forced by a grammar, proposed by the draft model, or found by prompt lookup. For
# prompt lookup, the source is the length of the n-gram that matched.
_Source = Literal["grammar", "model"] | int

_NGRAM_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
_INITIAL_ACCEPTANCE_RATES: dict[_Source, float] = {
    "grammar": 0.8,
    "model": 0.6,
    **dict(zip(_NGRAM_LENGTHS, (0.1, 0.25, 0.4, 0.5, 0.65, 0.8, 0.9), strict=True)),
}
_LEARNING_RATE = 0.1
_DRIFT_RATE = 0.02
_MIN_PROBABILITY = 0.05


class DraftToken(NamedTuple):
    """A draft token comes with the estimated chance that it and all before it are accepted."""

    token_id: int
    probability: float


class DraftProposer:
    """A proposer drafts what the grammar forces, and continues by prompt lookup (n-gram matching).

    Each proposal is compared with the tokens that follow, whether or not the model verified it. So
    learning the acceptance rates costs no forward.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._text = _as_text(tokens)
        self._acceptance_rates = dict(_INITIAL_ACCEPTANCE_RATES)
        self._pending: deque[tuple[int, _Source]] = deque()  # This is the latest proposal.

    def propose(self, constraint: Constraint | None) -> list[DraftToken]:
        forced = constraint.forced()[:MAX_DRAFT_TOKENS] if constraint else []
        self._pending = deque((token, "grammar") for token in forced)

        text = self._text + _as_text(forced)
        match_length, match_end = _find_longest_ngram(text)
        if match_length:
            # If the continuation is short, it is repeated to fill the draft.
            continuation = text[match_end : match_end + MAX_DRAFT_TOKENS] * MAX_DRAFT_TOKENS
            for offset, character in enumerate(continuation[: MAX_DRAFT_TOKENS - len(forced)]):
                # If the earlier draft tokens are accepted, the match is that much longer.
                source = max(n for n in _NGRAM_LENGTHS if n <= match_length + offset)
                self._pending.append((ord(character), source))
        return self._pending_draft()

    def propose_from_model(self, tokens: list[int]) -> list[DraftToken]:
        """Replace the latest proposal with the draft model's tokens."""
        self._pending = deque((token, "model") for token in tokens)
        return self._pending_draft()

    def model_acceptance_rate(self) -> float:
        """Return the draft model's rate, which drifts back to its initial value with each call.

        The draft model is scored only when it runs, so a low rate could otherwise never recover.
        """
        rate = self._acceptance_rates["model"]
        rate += _DRIFT_RATE * (_INITIAL_ACCEPTANCE_RATES["model"] - rate)
        self._acceptance_rates["model"] = rate
        return rate

    def append(self, token_id: int) -> None:
        """Take the token that was really sampled, and score the proposal against it."""
        self._text += chr(token_id)
        if not self._pending:
            return
        proposed, source = self._pending.popleft()
        outcome = 1.0 if proposed == token_id else 0.0
        rate = self._acceptance_rates[source]
        self._acceptance_rates[source] = rate + _LEARNING_RATE * (outcome - rate)
        if proposed != token_id:
            self._pending.clear()

    def _pending_draft(self) -> list[DraftToken]:
        draft = []
        probability = 1.0
        for token_id, source in self._pending:
            probability *= self._acceptance_rates[source]
            if probability < _MIN_PROBABILITY:
                break
            draft.append(DraftToken(token_id, probability))
        return draft


def _as_text(tokens: list[int]) -> str:
    """Turn each token id into one character, because Python searches strings quickly."""
    return "".join(map(chr, tokens))


def _find_longest_ngram(text: str) -> tuple[int, int]:
    """Find the longest suffix of the text that also occurs earlier.

    Return its length, which is 0 if there is none, and where its latest earlier occurrence ends.
    """
    match_length = 0
    match_end = len(text) - 1
    for length in _NGRAM_LENGTHS:
        start = text.rfind(text[-length:], 0, match_end)
        if start < 0:
            break
        match_length = length
        match_end = start + length
    return match_length, match_end
