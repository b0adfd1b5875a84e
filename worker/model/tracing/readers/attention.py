"""The attention reader finds what turns the QKV projections' outputs into the next matrix's input.

It first finds the head layout from the first token, which attends only to itself. It then tries
each position encoding, with the softmax scale that the second token implies. Soft caps, clips and
sliding windows do not show in a short trace of small values, so verification adds them.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from worker.model import reference
from worker.model.spec import Attention, Heads, Norm, Projection
from worker.model.tracing.fitting import TOLERANCE, best_candidate, fit_linear, relative_error
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.positions import PositionCandidates
from worker.model.tracing.trace import LinearCall

_HEAD_COUNT_NAMES = "head"  # This regex matches config fields such as num_attention_heads.
_SCALE_SNAP_TOLERANCE = 1e-3
_MIN_PROBABILITY = 1e-9  # This keeps the logit of an attention probability finite.


@dataclass(frozen=True, eq=False)
class AttentionCalls:
    """These are the recorded calls of one attention layer, on which candidates are tried."""

    qkv: list[LinearCall]  # There are one to three, in the order in which the code made them.
    norms: list[Norm]  # These ran between the QKV projections and the output projection.
    out: LinearCall

    @cached_property
    def qkv_projections(self) -> list[Projection]:
        return [call.projection for call in self.qkv]

    @cached_property
    def sizes(self) -> tuple[list[int], list[int]]:
        """These are the sizes of the QKV projections' outputs, and those of the norms."""
        projection_sizes = [projection.out_features for projection in self.qkv_projections]
        norm_sizes = [len(norm.weight) for norm in self.norms]
        return projection_sizes, norm_sizes

    def split_heads(self, candidate: Attention) -> tuple[Tensor, Tensor, Tensor]:
        """Return the candidate's queries, keys and values, each as [tokens, heads, head_dim]."""
        if candidate.rotary:
            angles = torch.from_numpy(candidate.rotary.prompt_angles(0, len(self.out.input)))
        else:
            angles = torch.empty(0)
        outputs = {call.projection: call.output for call in self.qkv}
        projected = [outputs[projection] for projection in candidate.qkv]
        return reference.rotated_heads(candidate, projected, angles)

    def error(self, candidate: Attention) -> float:
        """Return how far the candidate's result is from the output projection's recorded input."""
        queries, keys, values = self.split_heads(candidate)
        positions = torch.arange(len(self.out.input))[None]
        mask = reference.attention_mask(candidate, positions, len(queries), queries.dtype)
        attended = reference.scaled_dot_product(candidate, queries, keys[None], values[None], mask)
        return relative_error(self.out.input, attended)

    def explains_first_token(self, candidate: Attention) -> bool:
        """Return True if the first token gets its own value, as it must whatever the scores are."""
        _, _, values = self.split_heads(candidate)
        first_values = values[0].repeat_interleave(candidate.heads.group_size, 0)
        return relative_error(self.out.input[0], first_values) < TOLERANCE


class AttentionReader:
    """One attention reader reads all of a model's layers, and first tries what fit earlier ones."""

    def __init__(self, config: ConfigValues, rotary_bases: Collection[float]) -> None:
        self._config = config
        self._position_candidates = PositionCandidates(config, rotary_bases)
        # This holds one example of each combination of heads and RoPE that has been found.
        self._variants: list[Attention] = []
        self._previous: tuple[Attention, AttentionCalls] | None = None

    def read(self, calls: AttentionCalls) -> Attention:
        """Return the attention that explains the calls, or decline the model."""
        subject = f"the attention before {calls.out.projection.name}"
        attention = best_candidate(self._candidates(calls), calls.error, subject)
        is_known_variant = any(
            variant.rotary is attention.rotary and variant.heads == attention.heads
            for variant in self._variants
        )
        if not is_known_variant:
            self._variants.append(attention)
        self._previous = (attention, calls)
        return attention

    def _candidates(self, calls: AttentionCalls) -> Iterator[Attention]:
        """Yield the likeliest candidates first, since the search stops at the first exact one."""
        like_previous = self._like_previous_layer(calls)
        if like_previous is not None:
            yield like_previous

        layouts = list(filter(calls.explains_first_token, self._layouts(calls)))
        for layout, variant in itertools.product(layouts, self._variants):
            if layout.heads == variant.heads:
                yield replace(
                    layout,
                    rotary=variant.rotary,
                    alibi_slopes=variant.alibi_slopes,
                    scale=variant.scale,
                )
        for layout in layouts:
            for encoding in self._position_candidates.for_heads(layout.heads):
                unscaled = replace(
                    layout, rotary=encoding.rotary, alibi_slopes=encoding.alibi_slopes
                )
                yield replace(unscaled, scale=self._read_scale(unscaled, calls))

    def _like_previous_layer(self, calls: AttentionCalls) -> Attention | None:
        """Return the previous layer's attention with this layer's weights, if their sizes match."""
        if self._previous is None:
            return None
        previous, previous_calls = self._previous
        if previous_calls.sizes != calls.sizes:
            return None
        qkv = []
        for projection in previous.qkv:
            call_index = previous_calls.qkv_projections.index(projection)
            qkv.append(calls.qkv_projections[call_index])
        norms = dict(zip(previous_calls.norms, calls.norms, strict=True))
        return replace(
            previous,
            qkv=tuple(qkv),
            out=calls.out.projection,
            q_norm=norms[previous.q_norm] if previous.q_norm else None,
            k_norm=norms[previous.k_norm] if previous.k_norm else None,
        )

    def _layouts(self, calls: AttentionCalls) -> Iterator[Attention]:
        """Yield each way to assign the projections' outputs and the norms to q, k and v.

        These candidates have no position encoding yet, and a scale of 1.
        """
        projection_orders = list(itertools.permutations(calls.qkv_projections))
        norm_pairs = _norm_pairs(calls.norms)
        for head_count in self._config.numbers(_HEAD_COUNT_NAMES):
            head_layouts = _head_layouts(int(head_count), calls)
            for heads, qkv, norms in itertools.product(head_layouts, projection_orders, norm_pairs):
                q_norm, k_norm = norms
                # A norm can span all heads only in the first layout, where they lie side by side.
                is_contiguous = heads is head_layouts[0]
                if not _norm_fits(q_norm, heads.num_heads, heads.head_dim, is_contiguous):
                    continue
                if not _norm_fits(k_norm, heads.num_kv_heads, heads.head_dim, is_contiguous):
                    continue
                yield Attention(
                    qkv=qkv,
                    out=calls.out.projection,
                    heads=heads,
                    scale=1.0,
                    q_norm=q_norm,
                    k_norm=k_norm,
                )

    def _read_scale(self, candidate: Attention, calls: AttentionCalls) -> float:
        """Return the softmax scale that the second token's output implies.

        That output is `p * v0 + (1 - p) * v1`, where `logit(p) = scale * q1 . (k0 - k1) - slope`
        and the slope is ALiBi's. Each head gives one such equation for a least-squares fit.
        """
        queries, keys, values = calls.split_heads(candidate)
        group_size = candidate.heads.group_size
        keys = keys[:2].repeat_interleave(group_size, 1).double()
        values = values[:2].repeat_interleave(group_size, 1).double()

        value_difference = values[0] - values[1]
        shift = calls.out.input[1].view_as(value_difference) - values[1]
        probability = (shift * value_difference).sum(1) / value_difference.square().sum(1)
        probability = probability.clamp(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        scaled_difference = probability.logit()
        if candidate.alibi_slopes is not None:
            scaled_difference = scaled_difference + candidate.alibi_slopes
        unscaled_difference = (queries[1] * (keys[0] - keys[1])).sum(1)

        # A head whose softmax is saturated says little about the scale.
        confidence = probability * (1 - probability)
        fit = fit_linear(scaled_difference * confidence, [unscaled_difference * confidence])
        head_dim = candidate.heads.head_dim
        usual_scales = (head_dim**-0.5, 1, 1 / head_dim)
        return self._config.snap(
            fit.coefficients[0], *usual_scales, tolerance=_SCALE_SNAP_TOLERANCE
        )


def _head_layouts(num_heads: int, calls: AttentionCalls) -> list[Heads]:
    """Return the ways in which this many heads may lie in the concatenated QKV outputs."""
    q_size = calls.out.projection.in_features
    if num_heads == 0 or q_size % num_heads != 0:
        return []
    head_dim = q_size // num_heads
    qkv_size = sum(projection.out_features for projection in calls.qkv_projections)
    num_kv_heads, remainder = divmod(qkv_size - q_size, 2 * head_dim)
    if remainder != 0 or num_kv_heads < 1 or num_heads % num_kv_heads != 0:
        return []
    group_q_size = num_heads // num_kv_heads * head_dim  # These queries share one KV head.

    # In this layout, all queries come first, then all keys, and then all values.
    contiguous = Heads(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        q_stride=group_q_size,
        k_offset=q_size,
        v_offset=q_size + num_kv_heads * head_dim,
        kv_stride=head_dim,
    )
    layouts = [contiguous]
    if len(calls.qkv) <= 2:
        # In this layout, all queries come first, and then a key and a value for each KV head.
        layouts.append(replace(contiguous, v_offset=q_size + head_dim, kv_stride=2 * head_dim))
    if len(calls.qkv) == 1:
        # In this layout, each KV head has its queries, its key and its value together.
        stride = group_q_size + 2 * head_dim
        by_kv_head = replace(
            contiguous,
            q_stride=stride,
            k_offset=group_q_size,
            v_offset=group_q_size + head_dim,
            kv_stride=stride,
        )
        layouts.append(by_kv_head)
    return layouts


def _norm_pairs(norms: list[Norm]) -> list[tuple[Norm | None, Norm | None]]:
    """Return the ways to assign the norms to queries and keys. Both have one, or neither does."""
    if not norms:
        return [(None, None)]
    if len(norms) != 2:
        return []
    first, second = norms
    return [(first, second), (second, first)]


def _norm_fits(norm: Norm | None, num_heads: int, head_dim: int, is_contiguous: bool) -> bool:
    """Return True if a norm's weight and its groups each cover either one head or all of them."""
    if norm is None:
        return True
    all_heads = num_heads * head_dim
    if len(norm.weight) not in (head_dim, all_heads):
        return False
    return norm.group_size == head_dim or (is_contiguous and norm.group_size == all_heads)
