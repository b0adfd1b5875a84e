"""The attention reader finds what turns the QKV projections' outputs into the next matrix's input.

It first finds the head layout from the first token, which attends only to itself. It then tries
each position encoding, with the softmax scale that the second token implies. Soft caps, clips and
sliding windows do not show in a short trace of small values, so verification adds them.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from worker.model import reference
from worker.model.spec import Attention, Heads, Norm, Projection, Vector
from worker.model.tracing.fitting import TOLERANCE, best_candidate, fit_linear, relative_error
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.head_layouts import layout_candidates
from worker.model.tracing.readers.positions import PositionCandidates
from worker.model.tracing.trace import LinearCall

_HEAD_COUNT_NAMES = "head"  # This regex matches config fields such as num_attention_heads.
_SCALE_SNAP_TOLERANCE = 1e-3
_MIN_PROBABILITY = 1e-9  # This keeps the logit of an attention probability finite.


@dataclass(frozen=True, eq=False)
class AttentionCalls:
    """These are the recorded calls of one attention layer, on which candidates are tried."""

    qkv: list[LinearCall]  # There are one to four, in the order in which the code made them.
    norms: list[Norm]  # These ran between the QKV projections and the output projection.
    out: LinearCall
    vectors: list[Vector]  # These belong to the attention module itself.
    # These are the attention layers that were read before, by their indices.
    earlier_layers: dict[int, tuple[Attention, "AttentionCalls"]]

    @cached_property
    def qkv_projections(self) -> list[Projection]:
        return [call.projection for call in self.qkv]

    @cached_property
    def sizes(self) -> tuple[list[int], list[int]]:
        """These are the sizes of the QKV projections' outputs, and those of the norms."""
        projection_sizes = [projection.out_features for projection in self.qkv_projections]
        norm_sizes = [len(norm.weight) for norm in self.norms]
        return projection_sizes, norm_sizes

    def sinks_for(self, heads: Heads) -> Vector | None:
        """Return the module's parameter that has one value for each head, if there is one."""
        for vector in self.vectors:
            if len(vector.values) == heads.num_heads:
                return vector
        return None

    def split_heads(self, candidate: Attention) -> tuple[Tensor, Tensor, Tensor]:
        """Return the candidate's queries, keys and values, each as [tokens, heads, head_dim]."""
        if candidate.rotary:
            angles = torch.from_numpy(candidate.rotary.prompt_angles(0, len(self.out.input)))
        else:
            angles = torch.empty(0)
        if candidate.kv_source is None:
            return reference.rotated_heads(candidate, self._outputs(candidate), angles)
        source, source_calls = self.earlier_layers[candidate.kv_source]
        _, keys, values = source_calls.split_heads(source)
        queries = reference.split_queries(candidate, self._outputs(candidate))
        return reference.rotate(candidate, queries, angles), keys, values

    def ungated_result(self, candidate: Attention) -> Tensor:
        """Return the recorded result of attention, as it was before the candidate's output gate."""
        if candidate.gate is None:
            return self.out.input
        return self.out.input / reference.gate_values(candidate, self._outputs(candidate))

    def error(self, candidate: Attention) -> float:
        """Return how far the candidate's result is from the recorded one."""
        queries, keys, values = self.split_heads(candidate)
        attended = attend_within_prompt(candidate, queries, keys, values)
        return relative_error(self.ungated_result(candidate), attended)

    def explains_first_token(self, candidate: Attention) -> bool:
        """Return True if the first token gets its own value, as it must whatever the scores are."""
        _, _, values = self.split_heads(candidate)
        expected = values[0].repeat_interleave(candidate.heads.group_size, 0)
        recorded = self.ungated_result(candidate)[0].view_as(expected)
        if candidate.sinks is not None:  # A sink takes a share of the weight, but adds no value.
            expected = functional.normalize(expected)
            recorded = functional.normalize(recorded)
        return relative_error(recorded, expected) < TOLERANCE

    def _outputs(self, candidate: Attention) -> list[Tensor]:
        outputs = {call.projection: call.output for call in self.qkv}
        return [outputs[projection] for projection in candidate.qkv]


def attend_within_prompt(
    attention: Attention, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Return causal attention over one prompt that starts at position 0."""
    positions = torch.arange(len(queries))[None]
    mask = reference.attention_mask(attention, positions, len(queries), queries.dtype)
    return reference.scaled_dot_product(attention, queries, keys[None], values[None], mask)


class AttentionReader:
    """One attention reader reads all of a model's layers, and first tries what fit earlier ones."""

    def __init__(self, config: ConfigValues, positions: PositionCandidates) -> None:
        self._config = config
        self._position_candidates = positions
        # This holds one example of each combination of heads and RoPE that has been found.
        self._variants: list[Attention] = []
        self._layers: dict[int, tuple[Attention, AttentionCalls]] = {}

    def read(
        self,
        layer_index: int,
        qkv: list[LinearCall],
        norms: list[Norm],
        out: LinearCall,
        vectors: list[Vector],
    ) -> Attention:
        """Return the attention that explains a layer's calls, or decline the model."""
        calls = AttentionCalls(qkv, norms, out, vectors, self._layers)
        subject = f"the attention before {out.projection.name}"
        attention = best_candidate(self._candidates(calls), calls.error, subject)
        is_known_variant = any(
            variant.rotary is attention.rotary and variant.heads == attention.heads
            for variant in self._variants
        )
        if not is_known_variant:
            self._variants.append(attention)
        self._layers[layer_index] = (attention, calls)
        return attention

    def _candidates(self, calls: AttentionCalls) -> Iterator[Attention]:
        """Yield the likeliest candidates first, since the search stops at the first exact one."""
        like_previous = self._like_previous_layer(calls)
        if like_previous is not None:
            yield like_previous

        layouts = list(filter(calls.explains_first_token, self._layouts(calls)))
        for layout, variant in itertools.product(layouts, self._variants):
            heads = (layout.heads.num_heads, layout.heads.head_dim)
            if heads == (variant.heads.num_heads, variant.heads.head_dim):
                yield replace(
                    layout,
                    rotary=variant.rotary,
                    alibi_slopes=variant.alibi_slopes,
                    scale=variant.scale,
                )
        unscaled = []
        for layout in layouts:
            for encoding in self._position_candidates.for_heads(layout.heads):
                candidate = replace(
                    layout, rotary=encoding.rotary, alibi_slopes=encoding.alibi_slopes
                )
                unscaled.append(candidate)
                yield replace(candidate, scale=self._read_scale(candidate, calls))
        # The scale cannot be measured beside a sink, or if the softmax is saturated.
        for candidate in unscaled:
            for scale in _usual_scales(candidate.heads):
                yield replace(candidate, scale=scale)

    def _like_previous_layer(self, calls: AttentionCalls) -> Attention | None:
        """Return the previous layer's attention with this layer's weights, if their sizes match."""
        if not self._layers:
            return None
        previous, previous_calls = self._layers[max(self._layers)]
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
            v_norm=norms[previous.v_norm] if previous.v_norm else None,
            sinks=calls.sinks_for(previous.heads),
        )

    def _layouts(self, calls: AttentionCalls) -> Iterator[Attention]:
        """Yield candidates that have no position encoding yet, and a scale of 1."""
        out = calls.out.projection
        [first, *others] = calls.qkv_projections
        if not others and first.out_features == out.in_features and len(calls.norms) <= 1:
            # The layer has only queries, so it shares the keys and values of an earlier one.
            q_norm = next(iter(calls.norms), None)
            for index, (source, _) in reversed(calls.earlier_layers.items()):
                heads = source.heads
                is_same_size = heads.num_heads * heads.head_dim == out.in_features
                if source.kv_source is None and is_same_size:
                    heads = replace(heads, q_stride=heads.group_size * heads.head_dim, q_gap=0)
                    yield Attention((first,), out, heads, 1.0, q_norm, kv_source=index)
            return
        for head_count in self._config.numbers(_HEAD_COUNT_NAMES):
            for layout in layout_candidates(
                int(head_count), calls.qkv_projections, calls.norms, out
            ):
                yield replace(layout, sinks=calls.sinks_for(layout.heads))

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
        shift = calls.ungated_result(candidate)[1].view_as(value_difference) - values[1]
        probability = (shift * value_difference).sum(1) / value_difference.square().sum(1)
        probability = probability.clamp(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        scaled_difference = probability.logit()
        if candidate.alibi_slopes is not None:
            scaled_difference = scaled_difference + candidate.alibi_slopes
        unscaled_difference = (queries[1] * (keys[0] - keys[1])).sum(1)

        # A head whose softmax is saturated says little about the scale.
        confidence = probability * (1 - probability)
        fit = fit_linear(scaled_difference * confidence, [unscaled_difference * confidence])
        usual_scales = _usual_scales(candidate.heads)
        return self._config.snap(
            fit.coefficients[0], *usual_scales, tolerance=_SCALE_SNAP_TOLERANCE
        )


def _usual_scales(heads: Heads) -> tuple[float, ...]:
    return heads.head_dim**-0.5, 1, 1 / heads.head_dim
