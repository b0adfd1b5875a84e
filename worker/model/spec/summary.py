"""This module describes a decoder spec in a line, for the log and for /info."""

from worker.model.spec.attention import Attention, LatentAttention
from worker.model.spec.decoder import Decoder
from worker.model.spec.feed_forward import MLP, MoE
from worker.model.spec.recurrent import LinearAttention, ShortConv
from worker.model.spec.traversal import find_parts
from worker.model.spec.weights import Norm


def describe(decoder: Decoder) -> str:
    """Return the number of layers, and each distinct feature once."""
    features = []
    for norm in find_parts(decoder, Norm):
        features.append("LayerNorm" if norm.subtract_mean else "RMSNorm")
    for mlp in find_parts(decoder, MLP):
        features.append(_name_of_mlp(mlp))
    for rotary in decoder.rotaries:
        features.append(f"{rotary.parameters['rope_type']} rotary".removeprefix("default "))
    if decoder.position_embedding is not None:
        features.append("learned positions")
    if decoder.per_layer_embedding is not None:
        features.append("per-layer embeddings")
    if decoder.logit_softcap:
        features.append("caps")

    for layer in decoder.layers:
        if layer.parallel:
            features.append("parallel residual")
        match layer.mixer:
            case Attention():
                features += _features_of_attention(layer.mixer)
            case LatentAttention():
                features.append("latent attention")
            case LinearAttention():
                features.append("gated delta rule" if layer.mixer.is_delta_rule else "Mamba-2")
            case ShortConv():
                features.append("short convolution")
    for moe in find_parts(decoder, MoE):
        features.append(f"{moe.top_k} of {len(moe.experts)} experts")
    distinct_features = dict.fromkeys(features)
    return f"{len(decoder.layers)} layers: {', '.join(distinct_features)}"


def _name_of_mlp(mlp: MLP) -> str:
    if mlp.clamped:
        return "clamped SwiGLU"
    return mlp.activation if mlp.gate_half is None else f"gated {mlp.activation}"


def _features_of_attention(attention: Attention) -> list[str]:
    is_present = {
        "ALiBi": attention.alibi_slopes is not None,
        "query and key norms": attention.q_norm is not None,
        "output gates": attention.gate is not None,
        "attention sinks": attention.sinks is not None,
        "a query scale by position": attention.query_scale is not None,
        "shared KV": attention.kv_source is not None,
        "caps": bool(attention.softcap or attention.clip_qkv),
        f"a window of {attention.sliding_window}": attention.sliding_window > 0,
    }
    return [feature for feature, present in is_present.items() if present]
