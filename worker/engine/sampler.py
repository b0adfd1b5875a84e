"""From one row of logits to a token. Nothing here sorts the whole vocabulary if it can help it."""

import random

import numpy as np

from streaming import TokenScore
from worker.engine.job import Ids, Job, Logits
from worker.errors import GenerationError, RequestError

_GREEDY_BELOW = 1e-6
_GROUP = 32


class Sampler:
    """One sequence's sampling state, with a random generator of its own."""

    def __init__(self, job: Job) -> None:
        self.constraint = job.new_constraint() if job.new_constraint else None
        self._stopping = job.stopping
        self._sampling = s = job.sampling
        # Seeded by text, because an integer seed would make -1 and 1 the same.
        self._random = random.Random(None if job.seed is None else str(job.seed))
        self._drawn = 0
        self._penalises = bool(
            s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty
        )
        # Distinct tokens so far, and how often each was generated.
        seen = dict.fromkeys(job.prompt if s.repetition_penalty != 1 else ())
        self._slot_of = {token: slot for slot, token in enumerate(seen)}
        self._seen = np.array(list(seen), dtype=np.intp)
        self._counts = np.zeros(len(seen), dtype=np.float32)

    def draw(self, logits: Logits) -> int:
        """Choose the next token. `logits` is overwritten."""
        require_finite(logits)
        self._adjust(logits)
        best = int(logits.argmax())
        if logits[best] == -np.inf:
            raise RequestError("No token satisfies all of the request's constraints.")
        greedy = self._sampling.temperature < _GREEDY_BELOW or self._sampling.top_k == 1
        token = best if greedy else self._sample(logits, float(logits[best]))
        self._note(token)
        return token

    def _adjust(self, logits: Logits) -> None:
        s = self._sampling
        if len(self._seen):
            values, penalty = logits[self._seen], s.repetition_penalty
            values = np.where(values < 0, values * penalty, values / penalty)
            values -= s.frequency_penalty * self._counts + s.presence_penalty * (self._counts > 0)
            logits[self._seen] = values
        if s.logit_bias:
            logits[s.bias[0]] += s.bias[1]
        if self.constraint:
            self.constraint.restrict(logits)
        if self._drawn < self._stopping.min_tokens:
            logits[self._stopping.id_array] = -np.inf

    def _sample(self, logits: Logits, top: float) -> int:
        s = self._sampling
        ids = largest(logits, s.top_k) if 0 < s.top_k < len(logits) else None
        weights = np.exp(((logits if ids is None else logits[ids]) - top) / s.temperature)
        if s.top_p < 1:
            kept = _nucleus(weights, s.top_p)
            ids, weights = (kept if ids is None else ids[kept]), weights[kept]
        if s.min_p > 0:
            weights[weights < s.min_p] = 0
        index = _pick(weights, self._random.random())
        return index if ids is None else int(ids[index])

    def _note(self, token: int) -> None:
        self._drawn += 1
        if self.constraint:
            self.constraint.advance(token)
        if self._penalises:
            if token not in self._slot_of:
                self._slot_of[token] = len(self._seen)
                self._seen = np.append(self._seen, token)
                self._counts = np.append(self._counts, np.float32(0))
            self._counts[self._slot_of[token]] += 1


def require_finite(logits: Logits) -> None:
    if not np.isfinite(logits.max()):  # minus infinity beside real values is a model's own mask
        raise GenerationError("The model produced NaN or infinite logits for this request.")


def largest(values: Logits, count: int) -> Ids:
    """Indices of the `count` largest values, largest first."""
    groups = len(values) // _GROUP
    if groups > count:
        # The count-th largest of the groups' maxima is a floor that few values pass.
        maxima = values[: groups * _GROUP].reshape(_GROUP, groups).max(axis=0)
        floor = np.partition(maxima, -count)[-count]
        ids = np.flatnonzero(values >= floor if floor > -np.inf else values > floor)
    else:
        ids = np.flatnonzero(values > -np.inf)
    return ids[np.argsort(-values[ids], kind="stable")[:count]]


def _nucleus(weights: Logits, top_p: float) -> Ids:
    """The fewest heaviest entries that hold `top_p` of the total. The heaviest weighs 1."""
    wanted = top_p * float(weights.sum())
    for floor in (1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 0.0):
        ids = np.flatnonzero(weights > floor)
        if weights[ids].sum() >= wanted:
            break
    ids = ids[np.argsort(-weights[ids])]
    return ids[: int(np.searchsorted(np.cumsum(weights[ids], dtype=np.float64), wanted)) + 1]


def _pick(weights: Logits, uniform: float) -> int:
    """Inverts the cumulative distribution, by blocks first: a running sum is slow."""
    block = 256
    ends = np.cumsum(np.add.reduceat(weights, np.arange(0, len(weights), block)), dtype=np.float64)
    target = uniform * ends[-1]
    index = int(np.searchsorted(ends, target, side="right"))
    within = np.cumsum(weights[index * block : (index + 1) * block], dtype=np.float64)
    rest = min(target - (ends[index - 1] if index else 0.0), np.nextafter(within[-1], 0))
    return index * block + int(np.searchsorted(within, rest, side="right"))


def log_probabilities(logits: Logits) -> Logits:
    require_finite(logits)
    shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def score(logprobs: Logits, token_id: int, alternatives: int) -> TokenScore:
    ids = largest(logprobs, alternatives).tolist() if alternatives else []
    # JSON has no infinity; -9999 is what OpenAI's API says for an impossible token.
    own = max(float(logprobs[token_id]), -9999.0)
    return TokenScore(token_id, own, tuple((i, float(logprobs[i])) for i in ids))
