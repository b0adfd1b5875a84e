"""The families, each as its differences from Llama, and reading a loaded model by them."""

from dataclasses import dataclass, replace
from typing import Any

from worker.loading.anatomy import (
    declared_context,
    find_head,
    is_linear,
    original_context,
    rope_settings,
    setting,
)
from worker.runners.fused.decoder import Decoder, Layer, UnsupportedError
from worker.runners.fused.positions import Rotary, alibi_slopes, make_rotary


@dataclass(frozen=True)
class Family:
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, ...] = ()
    out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    qkv_by_kv_head: bool = False
    rotary_share: float = 1.0  # of each head, unless the config says
    rotary_adjacent: bool = False
    slides: bool = False  # honours `sliding_window`
    requires: tuple[tuple[str, object], ...] = ()  # config values, where the key exists


_LLAMA = Family()
_SLIDING = Family(slides=True)
_BAICHUAN = Family(qkv=("self_attn.W_pack",))

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _SLIDING,
    "qwen2": _SLIDING,
    "qwen3": replace(_SLIDING, qk_norms=("self_attn.q_norm", "self_attn.k_norm")),
    "phi3": replace(_SLIDING, qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",)),
    "glm": Family(gate_up=("mlp.gate_up_proj",), rotary_adjacent=True),
    "chatglm": Family(
        embedding="transformer.embedding.word_embeddings",
        layers="transformer.encoder.layers",
        final_norm="transformer.encoder.final_layernorm",
        qkv=("self_attention.query_key_value",),
        out="self_attention.dense",
        gate_up=("mlp.dense_h_to_4h",),
        down="mlp.dense_4h_to_h",
        rotary_share=0.5,
        rotary_adjacent=True,
        requires=(
            ("rmsnorm", True),
            ("multi_query_attention", True),
            ("apply_residual_connection_post_layernorm", False),
            ("pre_seq_len", None),
        ),
    ),
    "baichuan": _BAICHUAN,
    "internlm": _LLAMA,
    "internlm2": Family(
        embedding="model.tok_embeddings",
        attention_norm="attention_norm",
        qkv=("attention.wqkv",),
        out="attention.wo",
        mlp_norm="ffn_norm",
        gate_up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
        qkv_by_kv_head=True,
    ),
}

# Switches that act only at lengths, or on values, that a short probe does not reach.
_UNIMPLEMENTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "attention_chunk_size",
    "dual_chunk_attention_config",
    "use_logn_attn",
    "use_dynamic_ntk",
    "clip_qkv",
)


def describe(model: Any, context: int) -> Decoder:
    """Raises UnsupportedError unless the whole model is accounted for."""
    config, name = model.config, str(model.config.model_type).lower()
    family = FAMILIES.get(name)
    if family is None:
        raise UnsupportedError(f"{name} is not one of its families")
    for key, value in (("hidden_act", "silu"), *family.requires):
        if getattr(config, key, value) != value:
            raise UnsupportedError(f"it does not implement {key}={getattr(config, key)!r}")
    for key in _UNIMPLEMENTED:
        if getattr(config, key, None):
            raise UnsupportedError(f"it does not implement {key}")
    try:
        decoder = _read(model, name, family, context)
    except (AttributeError, KeyError, TypeError) as error:
        raise UnsupportedError(f"the model is not laid out as {name} is ({error})") from error
    _require_shapes(model, decoder)
    return decoder


def _read(model: Any, name: str, family: Family, context: int) -> Decoder:
    config = model.config
    heads, width = config.num_attention_heads, config.hidden_size
    head_dim = setting(config, "head_dim", "kv_channels", default=width // heads)
    modules = model.get_submodule(family.layers)
    windows = _windows(model, family, len(modules), context)
    layers = [_layer(m, family, window) for m, window in zip(modules, windows, strict=True)]
    alibi = hasattr(model.get_submodule(family.layers.partition(".")[0]), "alibi_mask")
    return Decoder(
        family=name,
        embedding=model.get_submodule(family.embedding),
        layers=layers,
        final_norm=model.get_submodule(family.final_norm).weight,
        head=find_head(model),
        width=width,
        ffn=layers[0].down.in_features,
        heads=heads,
        kv_heads=(sum(m.out_features for m in layers[0].qkv) // head_dim - heads) // 2,
        head_dim=head_dim,
        epsilon=setting(config, "rms_norm_eps", "layernorm_epsilon"),
        rotary=None if alibi else _rotary(config, family, head_dim, context),
        slopes=alibi_slopes(heads) if alibi else None,
        qkv_by_kv_head=family.qkv_by_kv_head,
    )


def _layer(module: Any, family: Family, window: int) -> Layer:
    part = module.get_submodule
    q_norm, k_norm = [part(name).weight for name in family.qk_norms] or (None, None)
    return Layer(
        attention_norm=part(family.attention_norm).weight,
        qkv=[part(name) for name in family.qkv],
        q_norm=q_norm,
        k_norm=k_norm,
        out=part(family.out),
        mlp_norm=part(family.mlp_norm).weight,
        gate_up=[part(name) for name in family.gate_up],
        down=part(family.down),
        window=window,
    )


def _rotary(config: Any, family: Family, head_dim: int, context: int) -> Rotary:
    rope = rope_settings(config)
    theta = rope.get("rope_theta") or rope.get("base") or setting(config, "rope_theta", default=1e4)
    rope["rope_theta"] = theta * setting(config, "rope_ratio", default=1)
    share = setting(config, "partial_rotary_factor", default=family.rotary_share)
    dim = int(head_dim * rope.get("partial_rotary_factor", share))
    original = original_context(config)
    if rope["rope_type"] == "dynamic" and original and context > original:
        raise UnsupportedError("it does not implement dynamic NTK past the original context")
    declared = declared_context(config) or context
    rotary = make_rotary(rope, dim, family.rotary_adjacent, declared, original)
    if rotary is None:
        raise UnsupportedError(f"it does not implement {rope['rope_type']} rotary scaling")
    return rotary


def _windows(model: Any, family: Family, depth: int, context: int) -> list[int]:
    window = getattr(model.config, "sliding_window", None)
    if not window or window >= context:
        return [0] * depth
    if model.is_custom_code():  # versions of the old mask helper differ by one key
        raise UnsupportedError("it does not implement custom code's sliding window")
    if not family.slides:
        raise UnsupportedError("it does not implement sliding_window for this family")
    kinds = getattr(model.config, "layer_types", None) or ["sliding_attention"] * depth
    return [window if kind == "sliding_attention" else 0 for kind in kinds]


def _require_shapes(model: Any, d: Decoder) -> None:
    """The C kernels trust these sizes."""
    queries = d.heads * d.head_dim
    used = [d.embedding.weight, d.final_norm, *(d.head.parameters() if d.head else ())]
    sound = d.head is not None and d.kv_heads > 0 and d.heads % d.kv_heads == 0
    sound &= d.final_norm.shape == (d.width,) and d.embedding.weight.shape[1] == d.width
    sound &= d.rotary is None or d.rotary.dim <= d.head_dim
    for layer in d.layers:
        for modules, inputs, outputs in (
            (layer.qkv, d.width, queries + 2 * d.kv_heads * d.head_dim),
            ([layer.out], queries, d.width),
            (layer.gate_up, d.width, 2 * d.ffn),
            ([layer.down], d.ffn, d.width),
        ):
            sound &= all(is_linear(m) and m.in_features == inputs for m in modules)
            sound &= sum(getattr(m, "out_features", 0) for m in modules) == outputs
            used += [parameter for m in modules for parameter in m.parameters()]
        sound &= layer.attention_norm.shape == layer.mlp_norm.shape == (d.width,)
        head_norms = [norm for norm in (layer.q_norm, layer.k_norm) if norm is not None]
        sound &= all(norm.shape == (d.head_dim,) for norm in head_norms)
        used += [layer.attention_norm, layer.mlp_norm, *head_norms]
    if not sound:
        raise UnsupportedError("the model's layers do not have the sizes that its config gives")
    known = set(map(id, used))
    for name, parameter in model.named_parameters():
        if id(parameter) not in known:
            raise UnsupportedError(f"it has no place for {name}")
