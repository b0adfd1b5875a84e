"""A proposer drafts one sequence's next tokens, and learns how often its drafts are accepted.

A draft changes no output. Each token is still sampled from the served model's own logits, with its
own random number. When it equals the draft token, the logits after it have been computed already.
"""

from collections import deque
from typing import Literal, NamedTuple

from worker.engine.speculative.ngram_cache import MAX_CONTEXT_TOKENS, NgramCache
from worker.sampling.constraint import Constraint

MAX_DRAFT_TOKENS = 16

# A draft token is forced by a grammar, proposed by a draft model, predicted by the n-gram cache, or
# found by prompt lookup. Each source has an acceptance rate for each level. The level is the length
# of the n-gram that prompt lookup matched, or the tenth in which the cache's probability lies.
_Source = tuple[Literal["grammar", "model", "cache", "lookup"], int]
_GRAMMAR: _Source = ("grammar", 0)
_MODEL: _Source = ("model", 0)

_LOOKUP_RATES = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.5, 6: 0.65, 10: 0.8, 20: 0.9}
_NGRAM_LENGTHS = tuple(_LOOKUP_RATES)
_CACHE_LEVELS = 10
_INITIAL_ACCEPTANCE_RATES: dict[_Source, float] = {
    _GRAMMAR: 0.8,
    _MODEL: 0.6,
    **{("lookup", length): rate for length, rate in _LOOKUP_RATES.items()},
    **{("cache", level): (level + 0.5) / _CACHE_LEVELS for level in range(_CACHE_LEVELS)},
}
_LEARNING_RATE = 0.1
_DRIFT_RATE = 0.02
_MIN_PROBABILITY = 0.05


class DraftToken(NamedTuple):
    """A draft token comes with the estimated chance that it and all before it are accepted."""

    token_id: int
    probability: float


class DraftProposer:
    """A proposer drafts what the grammar forces, and then what n-grams predict.

    Each token after the forced ones comes from prompt lookup or from the n-gram cache, whichever
    has been right more often in such a case. Each proposal is compared with the tokens that follow,
    whether or not the model verified it. So learning the acceptance rates costs no forward.
    """

    def __init__(self, tokens: list[int], ngram_cache: NgramCache, cache_salt: bytes) -> None:
        self._text = _as_text(tokens)
        self._ngram_cache = ngram_cache
        self._cache_salt = cache_salt
        self._acceptance_rates = dict(_INITIAL_ACCEPTANCE_RATES)
        self._pending: deque[tuple[int, _Source]] = deque()  # This is the latest proposal.

    def propose(self, constraint: Constraint | None) -> list[DraftToken]:
        forced = constraint.forced()[:MAX_DRAFT_TOKENS] if constraint else []
        self._pending = deque((token, _GRAMMAR) for token in forced)
        text = self._text + _as_text(forced)
        match_length, match_end = _find_longest_ngram(text)
        probability = 1.0
        while len(self._pending) < MAX_DRAFT_TOKENS and probability >= _MIN_PROBABILITY:
            candidates = self._candidates(text, match_length, match_end)
            if not candidates:
                break
            token_id, source = max(candidates, key=lambda pair: self._acceptance_rates[pair[1]])
            self._pending.append((token_id, source))
            probability *= self._acceptance_rates[source]
            text += chr(token_id)
            if match_length and text[match_end] == text[-1]:
                match_length += 1
                match_end += 1
            else:
                match_length, match_end = _find_longest_ngram(text)
        return self._pending_draft()

    def propose_from_model(self, tokens: list[int]) -> list[DraftToken]:
        """Replace the latest proposal with the draft model's tokens."""
        self._pending = deque((token, _MODEL) for token in tokens)
        return self._pending_draft()

    def model_acceptance_rate(self) -> float:
        """Return the draft model's rate, which drifts back to its initial value with each call.

        The draft model is scored only when it runs, so a low rate could otherwise never recover.
        """
        rate = self._acceptance_rates[_MODEL]
        rate += _DRIFT_RATE * (_INITIAL_ACCEPTANCE_RATES[_MODEL] - rate)
        self._acceptance_rates[_MODEL] = rate
        return rate

    def append(self, token_id: int) -> None:
        """Take the token that was really sampled, and score the proposal against it."""
        self._ngram_cache.add(self._cache_salt, _last_tokens(self._text), token_id)
        self._text += chr(token_id)
        if not self._pending:
            return
        proposed, source = self._pending.popleft()
        outcome = 1.0 if proposed == token_id else 0.0
        rate = self._acceptance_rates[source]
        self._acceptance_rates[source] = rate + _LEARNING_RATE * (outcome - rate)
        if proposed != token_id:
            self._pending.clear()

    def _candidates(
        self, text: str, match_length: int, match_end: int
    ) -> list[tuple[int, _Source]]:
        """Return what prompt lookup and the n-gram cache each expect after the text."""
        candidates: list[tuple[int, _Source]] = []
        if match_length:
            length = max(length for length in _NGRAM_LENGTHS if length <= match_length)
            candidates.append((ord(text[match_end]), ("lookup", length)))
        if prediction := self._ngram_cache.predict(self._cache_salt, _last_tokens(text)):
            token_id, probability = prediction
            candidates.append((token_id, ("cache", int(probability * _CACHE_LEVELS))))
        return candidates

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


def _last_tokens(text: str) -> list[int]:
    return [ord(character) for character in text[-MAX_CONTEXT_TOKENS:]]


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
