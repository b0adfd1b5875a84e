"""This module computes logits with the C kernels, in two passes where that reads fewer bytes.

Greedy decoding and top-k sampling need only the largest logits. The first pass reads about half of
an int8 lm_head, and gives an upper bound on every logit. The second computes the exact logits of
the tokens whose bounds reach the k-th best. Every other token keeps its bound, which is too low to
be chosen. So the sampled token is always the one that the whole lm_head would give.
"""

from collections import defaultdict

import numpy as np

from worker.errors import TokenwellError
from worker.kernels.structures import MAX_BOUND_ROWS
from worker.model.spec import Decoder
from worker.quantization.linear.formats import NativeFormat
from worker.quantization.linear.native import TILE, NativeMatrix
from worker.sampling.cpu import CpuLogits, apply_penalties_and_mask
from worker.sampling.metadata import Logits, SamplerOutput, SamplingMetadata
from worker.sampling.params import FloatArray

_MIN_TWO_PASS_BYTES = 8 << 20  # A smaller lm_head is read sooner than its bounds are searched.
_MAX_TOP_K = 64
# The bounds that are this close to the k-th largest are the first to be made exact.
_GUESS_RANGES = (1.0, 4.0)
_FEW_CANDIDATES = 0.005  # This is a share of the vocabulary.
_LOWEST_FLOAT = float(np.finfo(np.float32).min)
# numpy's tanh is monotonic only up to its rounding, which this relative margin covers.
_THRESHOLD_MARGIN = 1e-5
# Two passes save nothing once the second reads more than this share of the tiles.
_MAX_TILE_SHARE = 0.35
_SHARE_LEARNING_RATE = 0.1
_SHARE_DRIFT_RATE = 0.002  # An estimate falls by this much while unused, so that it is tried again.


class NativeLmHead:
    """This is a decoder's packed lm_head, with the bias, scale and soft cap that follow it."""

    def __init__(self, decoder: Decoder, matrix: NativeMatrix) -> None:
        self.matrix = matrix
        bias = decoder.lm_head.bias
        self._bias = None if bias is None else bias.float().numpy()
        self._scale = decoder.logit_scale
        self._softcap = decoder.logit_softcap
        self._has_bounds = (
            matrix.format == NativeFormat.PLANES
            and matrix.nbytes >= _MIN_TWO_PASS_BYTES
            and matrix.shape[0] > _MAX_TOP_K
            and self._scale > 0  # A negative scale would turn upper bounds into lower ones.
        )
        # This is the share of the tiles that recent second passes read, for each k.
        self._tile_shares: defaultdict[int, float] = defaultdict(float)

    def logits(self, hidden: FloatArray) -> Logits:
        # With more rows, arithmetic takes the time, and the first pass would save none of that.
        if self._has_bounds and len(hidden) <= MAX_BOUND_ROWS:
            return TwoPassLogits(self, hidden)
        return CpuLogits(self.all_logits(hidden))

    def all_logits(self, hidden: FloatArray) -> FloatArray:
        return self.finish_in_place(self.matrix.multiply_array(hidden))

    def finish_in_place(self, products: FloatArray) -> FloatArray:
        """Turn the matmul's outputs into logits. A larger output never gives a smaller logit."""
        if self._bias is not None:
            products += self._bias
        if self._softcap:
            np.tanh(products * (self._scale / self._softcap), out=products)
            products *= self._softcap
        elif self._scale != 1:
            products *= self._scale
        return products

    def should_use_bounds(self, k: int) -> bool:
        """Return True if two passes have recently been the faster way to the k best logits."""
        if self._tile_shares[k] <= _MAX_TILE_SHARE:
            return True
        self._tile_shares[k] -= _SHARE_DRIFT_RATE
        return False

    def record_second_pass(self, k: int, num_tiles: int) -> None:
        share = num_tiles * TILE / self.matrix.shape[0]
        self._tile_shares[k] += _SHARE_LEARNING_RATE * (share - self._tile_shares[k])


class TwoPassLogits:
    """Two-pass logits are computed when they are sampled, and only as far as the sample needs."""

    def __init__(self, lm_head: NativeLmHead, hidden: FloatArray) -> None:
        self._lm_head = lm_head
        self._hidden = hidden
        self._bounds: FloatArray | None = None
        self._all_logits: FloatArray | None = None

    def sample(
        self, rows: list[int], metadata: list[SamplingMetadata]
    ) -> list[SamplerOutput | TokenwellError]:
        bounds = self._bounds_for(metadata)
        if bounds is None:
            return CpuLogits(self.numpy()).sample(rows, metadata)
        for row, row_metadata in zip(rows, metadata, strict=True):
            for attempt in row_metadata.attempts():
                self._make_best_exact(self._hidden[row], bounds[row], attempt)
            self._lm_head.finish_in_place(bounds[row])
        return CpuLogits(bounds).sample(rows, metadata)

    def numpy(self) -> FloatArray:
        if self._all_logits is None:
            self._all_logits = self._lm_head.all_logits(self._hidden)
        return self._all_logits

    def _bounds_for(self, metadata: list[SamplingMetadata]) -> FloatArray | None:
        """Return the result of the first pass, or None if all the logits should be computed."""
        counts = [_num_logits_needed(row_metadata) for row_metadata in metadata]
        if self._all_logits is not None or not counts or not all(counts):
            return None
        if self._bounds is None:
            if not all(map(self._lm_head.should_use_bounds, counts)):
                return None
            bounds = self._lm_head.matrix.upper_bounds(self._hidden)
            if not np.isfinite(bounds.max()):
                return None
            self._bounds = bounds
        return self._bounds

    def _make_best_exact(
        self, hidden: FloatArray, bounds: FloatArray, metadata: SamplingMetadata
    ) -> None:
        """Replace a row's bounds by exact outputs, wherever a token may be among the k best."""
        k = _num_logits_needed(metadata)
        metadata = metadata.clipped_to_vocab(len(bounds))
        matrix = self._lm_head.matrix
        scores = self._as_sampled(bounds, metadata)
        kth_bound = _kth_largest(scores, k)
        if kth_bound == -np.inf:  # Fewer than k tokens are allowed, so all of those are needed.
            matrix.multiply_where(hidden, scores, _LOWEST_FLOAT, bounds)
            return
        # The tokens with the largest bounds come first. The k-th best logit is at least theirs. If
        # that rules out too few others, the best tokens have smaller bounds, so more are tried.
        first_scores = scores
        for guess_range in _GUESS_RANGES:
            guess_threshold = np.float32(kth_bound - guess_range)
            matrix.multiply_where(hidden, first_scores, float(guess_threshold), bounds)
            scores = self._as_sampled(bounds, metadata)
            kth_guess = _kth_largest(scores[first_scores >= guess_threshold], k)
            threshold = kth_guess - _THRESHOLD_MARGIN * (1 + abs(kth_guess))
            if np.count_nonzero(scores >= threshold) < _FEW_CANDIDATES * len(scores):
                break
        num_tiles = matrix.multiply_where(hidden, scores, threshold, bounds)
        self._lm_head.record_second_pass(k, num_tiles)

    def _as_sampled(self, products: FloatArray, metadata: SamplingMetadata) -> FloatArray:
        """Return a row as the sampler will rank it. Each of these steps keeps a bound a bound."""
        scores = self._lm_head.finish_in_place(products.copy())
        apply_penalties_and_mask(scores, metadata)
        return scores


def _kth_largest(values: FloatArray, k: int) -> float:
    return float(values.max() if k == 1 else np.partition(values, -k)[-k])


def _num_logits_needed(metadata: SamplingMetadata) -> int:
    """Return how many of the best logits a sample depends on, or 0 if that is too many."""
    params = metadata.params
    if metadata.num_top_logprobs is not None:
        return 0  # A log-probability depends on every logit.
    if not params.temperature:
        return 1
    return params.top_k if params.top_k <= _MAX_TOP_K else 0
