"""The latent reader finds multi-head latent attention. The matrices' sizes give its shape."""

import itertools
from collections.abc import Collection
from dataclasses import replace

import torch

from worker.model import reference
from worker.model.spec import LatentAttention, UnsupportedError
from worker.model.tracing.fitting import best_candidate, relative_error, same_values
from worker.model.tracing.readers.attention import attend_within_prompt
from worker.model.tracing.readers.norm import NormReader, norm_with_output
from worker.model.tracing.readers.positions import PositionCandidates
from worker.model.tracing.trace import LinearCall, NormCall

_LINEAR_CALL_COUNTS = (4, 5)  # The queries have one projection, or two if they are low-rank.


def is_latent_attention(linear_calls: list[LinearCall], norm_calls: list[NormCall]) -> bool:
    """Return True if the matmul before a module's last one takes the output of a norm within it."""
    if len(linear_calls) not in _LINEAR_CALL_COUNTS:
        return False
    return norm_with_output(linear_calls[-2].input, norm_calls) is not None


class LatentReader:
    """One latent reader reads all of a model's layers, and first tries what fit the last one."""

    def __init__(
        self, norm_reader: NormReader, positions: PositionCandidates, scales: Collection[float]
    ) -> None:
        """`scales` holds the numbers that the model's code multiplies by."""
        self._norm_reader = norm_reader
        self._positions = positions
        self._scales = sorted(scales)
        self._previous: LatentAttention | None = None

    def read(self, linear_calls: list[LinearCall], norm_calls: list[NormCall]) -> LatentAttention:
        """Return the attention that explains a module's calls, or decline the model."""
        *first_calls, kv_up, out = linear_calls
        subject = f"the attention before {out.projection.name}"
        q_down, *others = first_calls
        kv_down = next((call for call in others if same_values(call.input, q_down.input)), None)
        q_up = next((call for call in others if call is not kv_down), None)
        kv_norm = norm_with_output(kv_up.input, norm_calls)
        if kv_down is None or kv_norm is None or kv_up.projection.bias is not None:
            raise UnsupportedError(f"no supported part computes {subject}")
        q_norm = norm_with_output(q_up.input, norm_calls) if q_up else None

        # The queries are longer than the keys that `kv_up` gives by one rotary part for each head.
        rotary_dim = kv_down.projection.out_features - kv_up.projection.in_features
        all_nope_dims = kv_up.projection.out_features - out.projection.in_features
        all_rotary_dims = (q_up or q_down).projection.out_features - all_nope_dims
        rotaries = []
        if rotary_dim > 0 and all_rotary_dims > 0 and all_rotary_dims % rotary_dim == 0:
            rotaries = [r for r in self._positions.rotaries(rotary_dim) if r.dim == rotary_dim]
        if not rotaries:
            raise UnsupportedError(f"no supported part computes {subject}")
        shape = LatentAttention(
            down=(q_down.projection, kv_down.projection),
            q_norm=self._norm_reader.read_optional(q_norm),
            q_up=q_up.projection if q_up else None,
            kv_norm=self._norm_reader.read(kv_norm),
            kv_up=kv_up.projection,
            out=out.projection,
            num_heads=all_rotary_dims // rotary_dim,
            rotary=rotaries[0],
            scale=1.0,
        )

        def error(candidate: LatentAttention) -> float:
            angles = torch.from_numpy(candidate.rotary.prompt_angles(0, len(out.input)))
            down_outputs = [q_down.output, kv_down.output]
            queries, cached = reference.latent_inputs(candidate, down_outputs, angles)
            keys, values = reference.expand_latents(candidate, cached)
            attended = attend_within_prompt(candidate.expanded, queries, keys, values)
            return relative_error(out.input, attended)

        choices = list(itertools.product(rotaries, self._scales))
        if self._previous is not None and self._previous.rotary in rotaries:
            choices.insert(0, (self._previous.rotary, self._previous.scale))
        candidates = (replace(shape, rotary=rotary, scale=scale) for rotary, scale in choices)
        self._previous = best_candidate(candidates, error, subject)
        return self._previous
