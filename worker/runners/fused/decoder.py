"""What the back ends know of a model, and of a step."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from worker.engine.job import Logits
from worker.engine.step import Chunk
from worker.runners.fused.positions import Rotary


class UnsupportedError(Exception):
    """Why the fused runner cannot serve a model."""


@dataclass(frozen=True)
class Layer:
    """Norms are weights; projections are modules, whose outputs lie side by side."""

    attention_norm: Tensor
    qkv: list[Any]
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Any
    mlp_norm: Tensor
    gate_up: list[Any]
    down: Any
    window: int  # keys that a query sees, itself included; 0 for all


@dataclass(frozen=True)
class Decoder:
    family: str
    embedding: Any
    layers: list[Layer]
    final_norm: Tensor
    head: Any
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    rotary: Rotary | None
    slopes: Tensor | None  # ALiBi
    qkv_by_kv_head: bool  # each KV head's queries, key and value lie together


class Backend(Protocol):
    def hidden_states(self, chunks: list[Chunk]) -> Any:
        """Run all layers and the final norm: an array with a row for each token of the chunks."""

    def logits(self, hidden: Any) -> Logits:
        """The logits of some of those rows."""
