"""This module computes logits with the C kernels, in two passes where that reads fewer bytes.

Greedy decoding and top-k sampling need only the largest logits. The first pass reads about half of
an int8 lm_head, and gives an upper bound on every logit. The second computes the exact logits of
the tokens whose bounds reach the k-th best. Every other token keeps its bound, which is too low to
be chosen. So the sampled token is always the one that the whole lm_head would give.
"""

import math
from collections import defaultdict

import numpy as np

from worker.errors import TokenwellError
from worker.kernels.library import Bytes
from worker.kernels.structures import LOWERED, MASKED, MAX_BOUND_ROWS, MAX_TOP_K, RAISED, TopKParams
from worker.model.spec import Decoder
from worker.quantization.linear.formats import NativeFormat
from worker.quantization.linear.native import TILE, NativeMatrix
from worker.sampling.cpu import CpuLogits
from worker.sampling.metadata import Logits, SamplerOutput, SamplingMetadata
from worker.sampling.params import FloatArray

_MIN_TWO_PASS_BYTES = 8 << 20  # A smaller lm_head is read sooner than its bounds are searched.
# Beyond this argument, tanh may round scores together that differ by two_pass.c's THRESHOLD_MARGIN.
_TANH_SATURATION = 2.0
# Looser bounds take less time, and still leave few candidates for the single best token.
_GREEDY_OUTLIER_RATIO = 4.0
# Two passes save nothing once the second reads more than this share of the tiles.
_MAX_TILE_SHARE = 0.35
_SHARE_LEARNING_RATE = 0.1
_SHARE_DRIFT_RATE = 0.002  # An estimate falls by this much while unused, so that it is tried again.


class NativeLmHead:
    """This is a decoder's packed lm_head, with the bias, scale and soft cap that follow it."""

    def __init__(self, decoder: Decoder, matrix: NativeMatrix) -> None:
        self.matrix = matrix
        bias = decoder.lm_head.bias
        self._bias = None if bias is None else bias.float().contiguous().numpy()
        self._scale = decoder.logit_scale
        self._softcap = decoder.logit_softcap
        self._has_bounds = (
            matrix.format == NativeFormat.PLANES
            and matrix.nbytes >= _MIN_TWO_PASS_BYTES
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

    def make_best_exact(
        self, hidden: FloatArray, bounds: FloatArray, metadata: SamplingMetadata
    ) -> None:
        """Replace a row's bounds by exact outputs, wherever a token may be among the k best."""
        changes = _changes_to_logits(metadata, len(bounds))
        ranking = TopKParams(
            bias=None if self._bias is None else self._bias.ctypes.data,
            changes=None if changes is None else changes.ctypes.data,
            k=_num_logits_needed(metadata),
            saturation=_TANH_SATURATION * (self._softcap or math.inf) / self._scale,
        )
        num_tiles = self.matrix.refine_top_k(hidden, ranking, bounds)
        self.record_second_pass(ranking.k, num_tiles)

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
                self._lm_head.make_best_exact(self._hidden[row], bounds[row], attempt)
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
            outlier_ratio = _GREEDY_OUTLIER_RATIO if max(counts) == 1 else 0.0
            bounds = self._lm_head.matrix.upper_bounds(self._hidden, outlier_ratio)
            if not np.isfinite(bounds.max()):
                return None
            self._bounds = bounds
        return self._bounds


def _changes_to_logits(metadata: SamplingMetadata, vocab_size: int) -> Bytes | None:
    """Return which tokens the sampler will lower, raise or mask, or None if it changes none."""
    if not metadata.repetition_penalty and not metadata.logit_offsets and metadata.mask is None:
        return None
    metadata = metadata.clipped_to_vocab(vocab_size)
    changes = np.zeros(vocab_size, np.uint8)
    if metadata.repetition_penalty:
        token_ids, penalty = metadata.repetition_penalty
        changes[token_ids] = LOWERED if penalty > 1 else RAISED
    for token_ids, offsets in metadata.logit_offsets:
        changes[token_ids[offsets < 0]] |= LOWERED
        changes[token_ids[offsets > 0]] |= RAISED
    if metadata.mask is not None:
        mask_bytes = metadata.mask.view(np.uint8)
        is_allowed = np.unpackbits(mask_bytes, count=vocab_size, bitorder="little")
        changes |= (1 - is_allowed) * MASKED
    return changes


def _num_logits_needed(metadata: SamplingMetadata) -> int:
    """Return how many of the best logits a sample depends on, or 0 if that is too many."""
    params = metadata.params
    if metadata.num_top_logprobs is not None:
        return 0  # A log-probability depends on every logit.
    if not params.temperature:
        return 1
    return params.top_k if params.top_k <= MAX_TOP_K else 0
