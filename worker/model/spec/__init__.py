"""These dataclasses describe a decoder-only language model, over the weights of a loaded model.

`tracing/` finds such a description, and `reference/` defines what each part computes.
"""

from worker.model.spec.attention import (
    Attention,
    Heads,
    LatentAttention,
    OutputGate,
    QueryScale,
)
from worker.model.spec.decoder import (
    Decoder,
    Layer,
    Mixer,
    PerLayerEmbedding,
    PerLayerInput,
    Residual,
    attention_of,
)
from worker.model.spec.feed_forward import (
    MLP,
    Activation,
    ClampedSwiglu,
    ExpertGroups,
    MoE,
    MoEBranches,
)
from worker.model.spec.recurrent import CausalConv, LinearAttention, Recurrent, ShortConv
from worker.model.spec.summary import describe
from worker.model.spec.traversal import find_parts, map_parts
from worker.model.spec.weights import Norm, Projection, UnsupportedError, Vector

__all__ = [
    "MLP",
    "Activation",
    "Attention",
    "CausalConv",
    "ClampedSwiglu",
    "Decoder",
    "ExpertGroups",
    "Heads",
    "LatentAttention",
    "Layer",
    "LinearAttention",
    "Mixer",
    "MoE",
    "MoEBranches",
    "Norm",
    "OutputGate",
    "PerLayerEmbedding",
    "PerLayerInput",
    "Projection",
    "QueryScale",
    "Recurrent",
    "Residual",
    "ShortConv",
    "UnsupportedError",
    "Vector",
    "attention_of",
    "describe",
    "find_parts",
    "map_parts",
]
