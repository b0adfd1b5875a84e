"""This module samples tokens on the CPU, one row of logits at a time, with numpy.

Sorting the whole vocabulary is slow, so top-k and top-p first narrow it down to a few candidates.
"""

import numpy as np

from streaming import TokenScore
from worker.errors import TokenwellError
from worker.sampling.metadata import (
    MIN_LOGPROB,
    SamplerOutput,
    SamplingMetadata,
    TokenParams,
    no_token_allowed_error,
    non_finite_logits_error,
    resolve_attempts,
)
from worker.sampling.params import FloatArray, IdArray

# Top-k takes the maximum of each group of this many values, to find a threshold cheaply.
_TOP_K_GROUP_SIZE = 32
# Top-p tries these thresholds in turn, until the weights above one hold enough probability.
_TOP_P_THRESHOLDS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 0.0)
# The cumulative distribution is computed over blocks of this many tokens, and then within one.
_CDF_BLOCK_SIZE = 256


class CpuLogits:
    """This class holds the logits of one step in a numpy array, of [rows, vocab_size]."""

    def __init__(self, logits: FloatArray) -> None:
        self._logits = logits

    def sample(
        self, rows: list[int], metadata: list[SamplingMetadata]
    ) -> list[SamplerOutput | TokenwellError]:
        """Sample a token from each of these rows, which may be overwritten in the process."""
        outputs = []
        for row, row_metadata in zip(rows, metadata, strict=True):
            outputs.append(_sample_row(self._logits[row], row_metadata))
        return outputs

    def numpy(self) -> FloatArray:
        return self._logits


# A runner returns this for a step that samples no token.
NO_LOGITS = CpuLogits(np.empty((0, 0), np.float32))


def _sample_row(logits: FloatArray, metadata: SamplingMetadata) -> SamplerOutput | TokenwellError:
    if metadata.resample is None:
        return _sample_in_place(logits, metadata)
    # The generator is lazy, so the second attempt runs only if the first token is rejected.
    outputs = (_sample_in_place(logits.copy(), attempt) for attempt in metadata.attempts())
    return resolve_attempts(metadata, outputs)


def _sample_in_place(
    logits: FloatArray, metadata: SamplingMetadata
) -> SamplerOutput | TokenwellError:
    if not has_finite_max(logits):
        return non_finite_logits_error()
    metadata = metadata.clipped_to_vocab(len(logits))

    # The reported log-probabilities are those of the raw logits.
    num_top_logprobs = metadata.num_top_logprobs
    logprobs = None
    if num_top_logprobs is not None:
        logprobs = log_softmax(logits)

    apply_penalties_and_mask(logits, metadata)
    token_id = int(logits.argmax())
    max_logit = float(logits[token_id])
    if max_logit == -np.inf:
        return no_token_allowed_error()
    if metadata.params.temperature:
        token_id = _sample_with_temperature(logits, max_logit, metadata.params)

    if logprobs is None:
        return SamplerOutput(token_id)
    return SamplerOutput(token_id, score_token(logprobs, token_id, num_top_logprobs or 0))


def apply_penalties_and_mask(logits: FloatArray, metadata: SamplingMetadata) -> None:
    if metadata.repetition_penalty:
        token_ids, penalty = metadata.repetition_penalty
        seen_logits = logits[token_ids]
        logits[token_ids] = np.where(seen_logits < 0, seen_logits * penalty, seen_logits / penalty)
    for token_ids, biases in metadata.logit_offsets:
        logits[token_ids] += biases
    if metadata.mask is not None:
        from llguidance.numpy import apply_token_bitmask_inplace  # Only a grammar needs it.

        apply_token_bitmask_inplace(logits, metadata.mask)


def _sample_with_temperature(logits: FloatArray, max_logit: float, params: TokenParams) -> int:
    """Apply top-k, temperature, top-p and min-p, and return the token that the random number picks.

    A weight is an unnormalized probability, scaled so that the likeliest token weighs 1.
    """
    candidate_ids: IdArray | None = None  # None stands for the whole vocabulary.
    if 0 < params.top_k < len(logits):
        candidate_ids = top_k_indices(logits, params.top_k)
        logits = logits[candidate_ids]
    weights = np.exp((logits - max_logit) / params.temperature)

    if params.top_p < 1:
        nucleus = _top_p_indices(weights, params.top_p)
        weights = weights[nucleus]
        candidate_ids = nucleus if candidate_ids is None else candidate_ids[nucleus]
    if params.min_p > 0:
        weights[weights < params.min_p] = 0

    index = _invert_cdf(weights, params.uniform)
    if candidate_ids is None:
        return index
    return int(candidate_ids[index])


def top_k_indices(values: FloatArray, k: int) -> IdArray:
    """Return the indices of the `k` largest values, largest first, leaving out minus infinity."""
    threshold = -np.inf
    num_groups = len(values) // _TOP_K_GROUP_SIZE
    if num_groups > k:
        # At least k values reach the k-th largest of the groups' maxima, and few others do.
        grouped = values[: num_groups * _TOP_K_GROUP_SIZE].reshape(_TOP_K_GROUP_SIZE, num_groups)
        threshold = np.partition(grouped.max(axis=0), -k)[-k]
    if threshold > -np.inf:
        candidates = np.flatnonzero(values >= threshold)
    else:
        candidates = np.flatnonzero(values > -np.inf)
    descending = np.argsort(-values[candidates], kind="stable")
    return candidates[descending[:k]]


def _top_p_indices(weights: FloatArray, top_p: float) -> IdArray:
    """Return the indices of the fewest weights that hold `top_p` of the total, largest first."""
    target_mass = top_p * float(weights.sum())
    for threshold in _TOP_P_THRESHOLDS:
        candidates = np.flatnonzero(weights > threshold)
        if weights[candidates].sum() >= target_mass:
            break
    candidates = candidates[np.argsort(-weights[candidates], kind="stable")]
    cumulative_mass = np.cumsum(weights[candidates], dtype=np.float64)
    last = int(np.searchsorted(cumulative_mass, target_mass))
    return candidates[: last + 1]


def _invert_cdf(weights: FloatArray, uniform: float) -> int:
    """Return the index at which the running sum of the weights passes `uniform` of their total.

    A running sum over the whole vocabulary is slow, so this finds the right block first.
    """
    block_sums = np.add.reduceat(weights, np.arange(0, len(weights), _CDF_BLOCK_SIZE))
    block_cdf = np.cumsum(block_sums, dtype=np.float64)
    target = uniform * block_cdf[-1]
    block = int(np.searchsorted(block_cdf, target, side="right"))
    if block > 0:
        target -= block_cdf[block - 1]

    start = block * _CDF_BLOCK_SIZE
    cdf = np.cumsum(weights[start : start + _CDF_BLOCK_SIZE], dtype=np.float64)
    # The block's two sums are rounded differently, which must not put the target past its end.
    target = min(target, np.nextafter(cdf[-1], 0))
    return start + int(np.searchsorted(cdf, target, side="right"))


def has_finite_max(logits: FloatArray) -> bool:
    """Return True if the largest logit is finite, which also rules out NaN.

    Minus infinity beside finite logits is allowed, because some models mask tokens that way.
    """
    return bool(np.isfinite(logits.max()))


def log_softmax(logits: FloatArray) -> FloatArray:
    """Return the log-softmax of one row of logits."""
    logprobs: FloatArray = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs


def score_token(logprobs: FloatArray, token_id: int, num_top_logprobs: int) -> TokenScore:
    """Return a token's log-probability, together with those of the likeliest tokens."""
    top_logprobs = []
    if num_top_logprobs:
        for top_id in top_k_indices(logprobs, num_top_logprobs).tolist():
            top_logprobs.append((top_id, float(logprobs[top_id])))
    token_logprob = max(float(logprobs[token_id]), MIN_LOGPROB)
    return TokenScore(token_id, token_logprob, tuple(top_logprobs))
