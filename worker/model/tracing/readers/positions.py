"""This module lists the position encodings that an attention layer may use: RoPE, ALiBi or none."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from worker.loading.introspection import declared_context, original_context, rope_settings
from worker.model.rope import Rotary, alibi_slopes
from worker.model.spec import Heads, QueryScale
from worker.model.tracing.readers.config_values import ConfigValues

# These regexes are searched for in the names of the config's numbers.
_THETA_NAMES = "theta|(rope|rotary).*base|freq"  # Examples are rope_theta and rotary_emb_base.
_THETA_MULTIPLIER_NAMES = "rope_ratio"
_ROTARY_SIZE_NAMES = "rotary|rope_pct|rope_dim"  # Examples are rotary_dim and rotary_pct.
_ALIBI_BIAS_NAMES = "alibi"  # An example is alibi_bias_max.
_QUERY_BETA_NAMES = "scaling_beta"  # An example is llama_4_scaling_beta.
_QUERY_PERIOD_NAMES = "original_max_position"

_DEFAULT_THETA = 1e4
_MIN_THETA = 10  # A power with a smaller base has some other purpose.
_DEFAULT_ALIBI_MAX_BIAS = 8
# These types of RoPE change their frequencies once a sequence exceeds the original context.
_LENGTH_DEPENDENT_TYPES = ("dynamic", "longrope")


@dataclass(frozen=True, eq=False)
class PositionEncoding:
    """A position encoding has at most one of its fields set."""

    rotary: Rotary | None = None
    alibi_slopes: Tensor | None = None


class PositionCandidates:
    """This class makes candidates from the config, and from the bases of powers in the code."""

    def __init__(self, config: ConfigValues, bases_in_code: Collection[float]) -> None:
        self._config = config
        self._thetas_in_code = sorted(base for base in bases_in_code if base > _MIN_THETA)
        # Layers must share their `Rotary` objects, because a decoder tells them apart by identity.
        self._rotaries_by_head_dim: dict[int, list[Rotary]] = {}

    def for_heads(self, heads: Heads) -> Iterator[PositionEncoding]:
        """Yield each kind of RoPE, then no encoding, and then each kind of ALiBi."""
        head_dim = heads.head_dim
        for rotary in self.rotaries(head_dim):
            yield PositionEncoding(rotary=rotary)
        yield PositionEncoding()
        max_biases = [_DEFAULT_ALIBI_MAX_BIAS, *self._config.numbers(_ALIBI_BIAS_NAMES)]
        for max_bias in dict.fromkeys(max_biases):
            slopes = alibi_slopes(heads.num_heads, max_bias)
            yield PositionEncoding(alibi_slopes=slopes)
            # Some code adds the bias before it scales the scores.
            yield PositionEncoding(alibi_slopes=slopes * head_dim**-0.5)

    def rotaries(self, head_dim: int) -> list[Rotary]:
        """Return each kind of RoPE for heads of this size."""
        if head_dim not in self._rotaries_by_head_dim:
            self._rotaries_by_head_dim[head_dim] = list(self._rotaries(head_dim))
        return self._rotaries_by_head_dim[head_dim]

    def _rotaries(self, head_dim: int) -> Iterator[Rotary]:
        """Yield every combination of a scaling, a theta, a rotary size and a pairing."""
        declared = declared_context(self._config.text_config) or 0
        original = original_context(self._config.text_config)
        combinations = itertools.product(
            self._scalings(), self._thetas(), self._rotary_dims(head_dim), (False, True)
        )
        for scaling, theta, dim, interleaved in combinations:
            parameters = {**scaling, "rope_theta": theta, "partial_rotary_factor": 1.0}
            rope_type = parameters["rope_type"]
            if rope_type == "proportional":  # It rotates all channels, but some by zero.
                parameters["partial_rotary_factor"] = scaling.get("partial_rotary_factor", 1.0)
            if rope_type == "longrope":
                parameters["original_max_position_embeddings"] = original
            rotary = Rotary(
                dim=dim,
                interleaved=interleaved,
                parameters=parameters,
                declared_context=declared,
                original_context=original if rope_type in _LENGTH_DEPENDENT_TYPES else None,
            )
            if _is_computable(rotary):
                yield rotary

    def _scalings(self) -> list[dict[str, Any]]:
        """Return the config's RoPE scalings, and then plain RoPE.

        The order matters: within its original context, dynamic NTK looks just like plain RoPE.
        """
        scalings = []
        for fields in self._config.dicts():
            if "type" not in fields and "rope_type" not in fields:
                continue
            scaling = rope_settings(fields)
            if scaling["rope_type"] != "default":
                scalings.append(scaling)
        return [*scalings, {"rope_type": "default"}]

    def _thetas(self) -> list[float]:
        multipliers = [1, *self._config.numbers(_THETA_MULTIPLIER_NAMES)]
        thetas = []
        for theta in [*self._config.numbers(_THETA_NAMES), _DEFAULT_THETA]:
            for multiplier in multipliers:
                thetas.append(theta * multiplier)
        return list(dict.fromkeys(thetas + self._thetas_in_code))

    def _rotary_dims(self, head_dim: int) -> list[int]:
        """Return how many of a head's channels may be rotated."""
        dims = []
        for size in [1, *self._config.numbers(_ROTARY_SIZE_NAMES), 0.5]:
            is_fraction = size <= 1
            dim = int(size * head_dim) if is_fraction else int(size)
            if 0 < dim <= head_dim and dim % 2 == 0 and dim not in dims:
                dims.append(dim)
        return dims


def query_scale_candidates(config: ConfigValues) -> list[QueryScale]:
    """Return the query scales that the config's numbers suggest."""
    pairs = itertools.product(
        config.numbers(_QUERY_BETA_NAMES), config.numbers(_QUERY_PERIOD_NAMES)
    )
    return [QueryScale(beta, int(period)) for beta, period in pairs]


def _is_computable(rotary: Rotary) -> bool:
    """Return False if transformers lacks this type of RoPE, or cannot make it in this size."""
    try:
        return rotary.prompt_angles(0, 1).shape == (1, rotary.dim)
    except Exception:
        return False
