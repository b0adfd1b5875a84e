"""Drawing tokens on the host. Nothing here sorts the whole vocabulary if it can help it."""

import numpy as np
from llguidance.numpy import apply_token_bitmask_inplace

from streaming import TokenScore
from worker.errors import TokenwellError
from worker.sampling.metadata import (
    IMPOSSIBLE,
    SamplerOutput,
    SamplingMetadata,
    TokenParams,
    not_finite,
    nothing_allowed,
    settle,
)
from worker.sampling.params import FloatArray, Ids

_GROUP = 32


class CpuLogits:
    def __init__(self, logits: FloatArray) -> None:
        self._logits = logits

    def draw(
        self, rows: list[int], draws: list[SamplingMetadata]
    ) -> list[SamplerOutput | TokenwellError]:
        return [_draw(self._logits[row], draw) for row, draw in zip(rows, draws, strict=True)]

    def numpy(self) -> FloatArray:
        return self._logits


NO_LOGITS = CpuLogits(np.empty((0, 0), np.float32))


def _draw(logits: FloatArray, draw: SamplingMetadata) -> SamplerOutput | TokenwellError:
    if draw.redraw is None:
        return _draw_in_place(logits, draw)
    return settle(draw, (_draw_in_place(logits.copy(), attempt) for attempt in draw.attempts()))


def _draw_in_place(logits: FloatArray, draw: SamplingMetadata) -> SamplerOutput | TokenwellError:
    if not is_sound(logits):
        return not_finite()
    draw = draw.within(len(logits))
    logprobs = None if draw.alternatives is None else log_probabilities(logits)
    if draw.repeated:
        ids, penalty = draw.repeated
        logits[ids] = np.where(logits[ids] < 0, logits[ids] * penalty, logits[ids] / penalty)
    for ids, values in draw.added:
        logits[ids] += values
    if draw.mask is not None:
        apply_token_bitmask_inplace(logits, draw.mask)
    best = int(logits.argmax())
    if logits[best] == -np.inf:
        return nothing_allowed()
    token = _sample(logits, float(logits[best]), draw.dials) if draw.dials.temperature else best
    return SamplerOutput(
        token, None if logprobs is None else score(logprobs, token, draw.alternatives or 0)
    )


def _sample(logits: FloatArray, top: float, dials: TokenParams) -> int:
    ids = largest(logits, dials.top_k) if 0 < dials.top_k < len(logits) else None
    weights = np.exp(((logits if ids is None else logits[ids]) - top) / dials.temperature)
    if dials.top_p < 1:
        kept = _nucleus(weights, dials.top_p)
        ids, weights = (kept if ids is None else ids[kept]), weights[kept]
    if dials.min_p > 0:
        weights[weights < dials.min_p] = 0
    index = _pick(weights, dials.uniform)
    return index if ids is None else int(ids[index])


def is_sound(logits: FloatArray) -> bool:
    return bool(np.isfinite(logits.max()))  # minus infinity beside real values is a model's mask


def largest(values: FloatArray, count: int) -> Ids:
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


def _nucleus(weights: FloatArray, top_p: float) -> Ids:
    """The fewest heaviest entries that hold `top_p` of the total. The heaviest weighs 1."""
    wanted = top_p * float(weights.sum())
    for floor in (1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 0.0):
        ids = np.flatnonzero(weights > floor)
        if weights[ids].sum() >= wanted:
            break
    ids = ids[np.argsort(-weights[ids], kind="stable")]
    return ids[: int(np.searchsorted(np.cumsum(weights[ids], dtype=np.float64), wanted)) + 1]


def _pick(weights: FloatArray, uniform: float) -> int:
    """Inverts the cumulative distribution, by blocks first: a running sum is slow."""
    block = 256
    ends = np.cumsum(np.add.reduceat(weights, np.arange(0, len(weights), block)), dtype=np.float64)
    target = uniform * ends[-1]
    index = int(np.searchsorted(ends, target, side="right"))
    within = np.cumsum(weights[index * block : (index + 1) * block], dtype=np.float64)
    rest = min(target - (ends[index - 1] if index else 0.0), np.nextafter(within[-1], 0))
    return index * block + int(np.searchsorted(within, rest, side="right"))


def log_probabilities(logits: FloatArray) -> FloatArray:
    shifted: FloatArray = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def score(logprobs: FloatArray, token_id: int, alternatives: int) -> TokenScore:
    ids = largest(logprobs, alternatives).tolist() if alternatives else []
    own = max(float(logprobs[token_id]), IMPOSSIBLE)
    return TokenScore(token_id, own, tuple((i, float(logprobs[i])) for i in ids))
