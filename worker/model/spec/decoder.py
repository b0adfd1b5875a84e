"""These parts of a decoder spec join mixers and feed-forward parts into layers and a model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from worker.model.rope import Rotary, prompt_span
from worker.model.spec.attention import Attention, LatentAttention, QueryScale
from worker.model.spec.feed_forward import MLP, Activation, MoE
from worker.model.spec.recurrent import LinearAttention, Recurrent, ShortConv
from worker.model.spec.weights import Norm, Projection, Vector
from worker.rope_regime import PositionSpan
from worker.sampling.params import FloatArray

if TYPE_CHECKING:  # Importing it would bring in the whole loader.
    from worker.lora.layers import LoRAManager

# A mixer is the part of a layer that moves information between positions.
Mixer = Attention | LatentAttention | LinearAttention | ShortConv


def attention_of(mixer: Mixer | None) -> Attention | None:
    """Return the attention that a mixer runs over its KV cache, or None if it has no such cache."""
    if isinstance(mixer, LatentAttention):
        return mixer.absorbed
    return mixer if isinstance(mixer, Attention) else None


@dataclass(frozen=True, eq=False)
class Residual:
    """A residual connection computes `x + scale * post_norm(sublayer(pre_norm(x)))`."""

    pre_norm: Norm | None
    post_norm: Norm | None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class PerLayerEmbedding:
    """This gives every layer a small input of its own for each token, as in Gemma 4 E2B.

    For all the layers side by side, that input is the following:

        scale * (table_scale * table[token] + norm(projection_scale * projection(embedding)))
    """

    table: Projection
    table_scale: float
    projection: Projection
    projection_scale: float
    norm: Norm
    scale: float


@dataclass(frozen=True, eq=False)
class PerLayerInput:
    """This sublayer adds `post_norm(out(activation(gate(x)) * input))` to the residual stream `x`.

    `input` is the layer's part of the `PerLayerEmbedding`.
    """

    gate: Projection
    activation: Activation
    out: Projection
    post_norm: Norm


@dataclass(frozen=True, eq=False)
class Layer:
    """A decoder layer is a mixer and a feed-forward sublayer, each in a residual connection.

    Either may be missing, as in Nemotron-H.
    """

    mixer: Mixer | None
    mixer_residual: Residual
    mlp: MLP | None  # Beside a mixture of experts, this is the shared expert.
    moe: MoE | None
    feed_forward_residual: Residual
    parallel: bool  # Both sublayers read the layer's input, as in GPT-J.
    per_layer_input: PerLayerInput | None = None  # This third sublayer comes last.
    output_scale: Vector | None = None  # Its one value multiplies the whole residual stream.

    @property
    def has_feed_forward(self) -> bool:
        return self.mlp is not None or self.moe is not None


@dataclass(frozen=True, eq=False)
class Decoder:
    """This is a whole model, from the embedding to the lm_head."""

    embedding: Projection  # Its weight has a row for each token.
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    lm_head: Projection
    embedding_scale: float = 1.0
    position_embedding: Projection | None = None  # These are learned absolute positions.
    first_position: int = 0  # Position 0 uses this row of them.
    embedding_norm: Norm | None = None
    final_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    adapters: "LoRAManager | None" = None
    per_layer_embedding: PerLayerEmbedding | None = None

    @property
    def hidden_size(self) -> int:
        return self.embedding.in_features

    @cached_property
    def attentions(self) -> list[Attention]:
        """Return the attention of each layer that has any. Latent attention is in absorbed form."""
        attentions = [attention_of(layer.mixer) for layer in self.layers]
        return [attention for attention in attentions if attention is not None]

    @cached_property
    def is_recurrent(self) -> bool:
        """True if any layer keeps a recurrent state."""
        return any(isinstance(layer.mixer, Recurrent) for layer in self.layers)

    @cached_property
    def angle_columns(self) -> dict[Rotary | QueryScale, int]:
        """Return the column at which each distinct RoPE or query scale starts in `angles`."""
        columns: dict[Rotary | QueryScale, int] = {}
        column = 0
        for attention in self.attentions:
            for encoding in (attention.rotary, attention.query_scale):
                if encoding is not None and encoding not in columns:
                    columns[encoding] = column
                    column += encoding.dim
        return columns

    @property
    def rotaries(self) -> list[Rotary]:
        return [encoding for encoding in self.angle_columns if isinstance(encoding, Rotary)]

    def activate_adapters(self, adapters: list[int]) -> AbstractContextManager[None]:
        """Return a context in which each row is computed with the LoRA adapter of its index."""
        return self.adapters.activate(adapters) if self.adapters else nullcontext()

    def angles(self, spans: Sequence[PositionSpan]) -> FloatArray:
        """Return a row for each position, with all the RoPEs' angles and any query scales."""
        if not self.angle_columns:
            num_positions = sum(span.end - span.start for span in spans)
            return np.empty((num_positions, 0), np.float32)
        return np.concatenate([encoding.angles(spans) for encoding in self.angle_columns], 1)

    def prompt_angles(self, start: int, end: int) -> FloatArray:
        """Return the angles of the positions from `start` on, in a prompt of `end` tokens."""
        return self.angles([prompt_span(start, end)])
