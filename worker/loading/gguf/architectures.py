"""This module knows, for each of llama.cpp's architectures, which transformers model it stands for.

Each function returns what that model's config needs beyond `common_config`. A GGUF file leaves out
whatever llama.cpp hard-codes for the architecture, so those values are written here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from worker.loading.gguf.hyperparameters import Hyperparameters

Config = dict[str, Any]

_DEFAULT_ROPE_BASE = 10_000.0
_GEMMA_3_27B_LAYERS = 62
_SIGMOID_GATING = 2  # This is a value of the key `expert_gating_func`.
_MAMBA_KEYS = (
    "ssm.conv_kernel",
    "ssm.state_size",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.time_step_rank",
)
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


def common_config(file: Hyperparameters) -> Config:
    """Return the settings that every architecture has. Those of single layers are the largest."""
    hidden_size = file["embedding_length"]
    num_heads = max(file.per_layer("attention.head_count"))
    return {
        "num_hidden_layers": file.num_layers,
        "hidden_size": hidden_size,
        "intermediate_size": max(file.per_layer("feed_forward_length", 0)),
        "num_attention_heads": num_heads,
        "num_key_value_heads": max(file.per_layer("attention.head_count_kv", num_heads)),
        "head_dim": file.get("attention.key_length", hidden_size // num_heads),
        "rms_norm_eps": file["attention.layer_norm_rms_epsilon"],
        "max_position_embeddings": file["context_length"],
        "vocab_size": file.model.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": not file.has_tensor("output.weight"),
    }


def _rope(file: Hyperparameters, common: Config, *, may_be_partial: bool = False) -> Config:
    """Return the `rope_parameters`."""
    rope: Config = {
        "rope_type": "default",
        "rope_theta": file.get("rope.freq_base", _DEFAULT_ROPE_BASE),
    }
    fraction = file.get("rope.dimension_count", common["head_dim"]) / common["head_dim"]
    if may_be_partial:
        rope["partial_rotary_factor"] = fraction
    elif fraction != 1:
        raise ValueError("its RoPE covers only a part of each head")
    return rope | _rope_scaling(file)


def _rope_scaling(file: Hyperparameters) -> Config:
    scaling_type = file.get("rope.scaling.type", "none")
    original_context = file.get("rope.scaling.original_context_length")
    if file.has_tensor("rope_freqs.weight"):
        # Llama 3's scaling is stored as a divisor for each frequency. That is LongRoPE with the
        # same divisors at every length.
        divisors = file.vector("rope_freqs.weight")
        return _long_rope(divisors, divisors, file["context_length"], attention_factor=1.0)
    if file.has_tensor("rope_factors_long.weight"):
        short = file.vector("rope_factors_short.weight")
        long = file.vector("rope_factors_long.weight")
        return _long_rope(short, long, original_context, file["rope.scaling.attn_factor"])
    if scaling_type == "none":
        old_factor = file.get("rope.scale_linear", 1)  # Files from 2023 have only this key.
        return {} if old_factor == 1 else {"rope_type": "linear", "factor": old_factor}
    if scaling_type not in ("linear", "yarn"):
        raise ValueError(f"it has the RoPE scaling {scaling_type!r}")

    scaling = {"rope_type": scaling_type, "factor": file["rope.scaling.factor"]}
    if scaling_type == "yarn":
        file.ignore("rope.scaling.finetuned")
        for key, name in _YARN_KEYS.items():
            if (value := file.get(f"rope.scaling.{key}")) is not None:
                scaling[name] = value
        if log_multiplier := file.get("rope.scaling.yarn_log_multiplier"):
            scaling |= {"mscale": 1.0, "mscale_all_dim": log_multiplier}
    return scaling


def _long_rope(
    short: list[float], long: list[float], original_context: int, attention_factor: float
) -> Config:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original_context,
        "attention_factor": attention_factor,
        "factor": 1.0,  # transformers wants one, and uses it only without an attention factor.
    }


def _has_attention_bias(file: Hyperparameters) -> bool:
    return file.has_tensor("blk.0.attn_q.bias") or file.has_tensor("blk.0.attn_qkv.bias")


def _sliding_layers(file: Hyperparameters, period: int) -> list[str]:
    """Return the `layer_types`. By default, the last layer of each period has full attention."""
    pattern = file.get("attention.sliding_window_pattern", period)
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern != 0 for layer in range(file.num_layers)]
    return ["sliding_attention" if slides else "full_attention" for slides in pattern]


def _experts(file: Hyperparameters, count_name: str) -> Config:
    return {count_name: file["expert_count"], "num_experts_per_tok": file["expert_used_count"]}


def _llama(file: Hyperparameters, common: Config) -> Config:
    config: Config = {"model_type": "llama", "rope_parameters": _rope(file, common)}
    if file.get("expert_count"):
        return config | _experts(file, "num_local_experts") | {"model_type": "mixtral"}
    file.ignore("expert_used_count")
    config["attention_bias"] = _has_attention_bias(file)
    config["mlp_bias"] = file.has_tensor("blk.0.ffn_up.bias")
    return config


def _mistral3(file: Hyperparameters, common: Config) -> Config:
    config = _llama(file, common)
    if beta := file.get("attention.temperature_scale"):
        config["model_type"] = "ministral3"
        config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config


def _qwen2(file: Hyperparameters, common: Config) -> Config:
    # The vision models rotate by three axes, and for text those are all the position.
    file.ignore("rope.dimension_sections", "n_deepstack_layers")
    return {"model_type": "qwen2", "rope_parameters": _rope(file, common)}


def _qwen_experts(file: Hyperparameters) -> Config:
    size = file["expert_feed_forward_length"]
    config = _experts(file, "num_experts") | {"moe_intermediate_size": size}
    if shared_size := file.get("expert_shared_feed_forward_length"):
        config["shared_expert_intermediate_size"] = shared_size
    return config


def _qwen2_moe(file: Hyperparameters, common: Config) -> Config:
    config = _qwen2(file, common) | _qwen_experts(file)
    return config | {"model_type": "qwen2_moe", "norm_topk_prob": False}


def _qwen3(file: Hyperparameters, common: Config) -> Config:
    return _qwen2(file, common) | {"model_type": "qwen3"}


def _qwen3_moe(file: Hyperparameters, common: Config) -> Config:
    config = _qwen2(file, common) | _qwen_experts(file)
    return config | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen3_5(file: Hyperparameters, common: Config) -> Config:
    interval = file.get("full_attention_interval", 4)
    by_interval = [(layer + 1) % interval != 0 for layer in range(file.num_layers)]
    layer_types = []
    for is_recurrent in file.per_layer("attention.recurrent_layers", by_interval):
        layer_types.append("linear_attention" if is_recurrent else "full_attention")
    rope = _rope(file, common, may_be_partial=True)
    rope["mrope_section"] = file["rope.dimension_sections"][:3]
    return {
        "model_type": "qwen3_5_text",
        "rope_parameters": rope,
        "layer_types": layer_types,
        "linear_conv_kernel_dim": file["ssm.conv_kernel"],
        "linear_num_key_heads": file["ssm.group_count"],
        "linear_key_head_dim": file["ssm.state_size"],
        "linear_num_value_heads": file["ssm.time_step_rank"],
        "linear_value_head_dim": file["ssm.inner_size"] // file["ssm.time_step_rank"],
    }


def _qwen3_5_moe(file: Hyperparameters, common: Config) -> Config:
    return _qwen3_5(file, common) | _qwen_experts(file) | {"model_type": "qwen3_5_moe_text"}


def _gemma_common(file: Hyperparameters) -> Config:
    return {
        "layer_types": _sliding_layers(file, period=6),
        "sliding_window": file["attention.sliding_window"],
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
    }


def _gemma_rope(file: Hyperparameters, full_attention: Config) -> Config:
    sliding_base = file.get("rope.freq_base_swa", _DEFAULT_ROPE_BASE)
    sliding = {"rope_type": "default", "rope_theta": sliding_base}
    return {"full_attention": full_attention, "sliding_attention": sliding}


def _gemma3(file: Hyperparameters, common: Config) -> Config:
    # The file omits the queries' scale. llama.cpp too knows the one exception by its depth.
    query_scalar = common["head_dim"]
    if file.num_layers == _GEMMA_3_27B_LAYERS:
        query_scalar = common["hidden_size"] // common["num_attention_heads"]
    return _gemma_common(file) | {
        "model_type": "gemma3_text",
        "rope_parameters": _gemma_rope(file, _rope(file, common)),
        "query_pre_attn_scalar": query_scalar,
    }


def _gemma4(file: Hyperparameters, common: Config) -> Config:
    config = _gemma_common(file)
    first_full_layer = config["layer_types"].index("full_attention")
    first_sliding_layer = config["layer_types"].index("sliding_attention")
    kv_heads = file.per_layer("attention.head_count_kv")
    mlp_sizes = file.per_layer("feed_forward_length")
    # The frequencies that proportional RoPE leaves out have a huge divisor.
    divisors = file.vector("rope_freqs.weight")
    file.ignore("rope.dimension_count", "rope.dimension_count_swa")
    full_rope = {
        "rope_type": "proportional",
        "rope_theta": file["rope.freq_base"],
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    config |= {
        "model_type": "gemma4_text",
        "rope_parameters": _gemma_rope(file, full_rope),
        "head_dim": file["attention.key_length_swa"],
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads[first_sliding_layer],
        "num_global_key_value_heads": kv_heads[first_full_layer],
        "attention_k_eq_v": not file.has_tensor(f"blk.{first_full_layer}.attn_v.weight"),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] > mlp_sizes[0],
        "hidden_size_per_layer_input": file["embedding_length_per_layer_input"],
        "vocab_size_per_layer_input": common["vocab_size"],
    }
    if file.get("expert_count"):
        config["enable_moe_block"] = True
        config["num_experts"] = file["expert_count"]
        config["top_k_experts"] = file["expert_used_count"]
        config["moe_intermediate_size"] = file["expert_feed_forward_length"]
    return config


def _granite(file: Hyperparameters, common: Config) -> Config:
    """Return the simplest of the Granite classes that has all of the file's parts."""
    config = {
        "attention_multiplier": file.get("attention.scale", common["head_dim"] ** -0.5),
        "embedding_multiplier": file.get("embedding_scale", 1.0),
        "residual_multiplier": file.get("residual_scale", 1.0),
        "logits_scaling": file["logit_scale"],
        "attention_bias": _has_attention_bias(file),
        "rope_parameters": _rope(file, common),
        "num_local_experts": file.get("expert_count", 0),
        "num_experts_per_tok": file.get("expert_used_count", 0),
    }
    shared_size = file.get("expert_shared_feed_forward_length", 0)
    kv_heads = file.per_layer("attention.head_count_kv")
    uses_rope = file.get("rope.scaling.finetuned", True)
    if all(kv_heads) and uses_rope:
        file.ignore(*_MAMBA_KEYS)  # The converter writes them even if no layer is Mamba's.
        if not config["num_local_experts"]:
            return config | {"model_type": "granite"}
        if not shared_size:
            return config | {"model_type": "granitemoe"}
        return config | {"model_type": "granitemoeshared", "shared_intermediate_size": shared_size}

    return config | {
        "model_type": "granitemoehybrid",
        "shared_intermediate_size": shared_size,
        "layer_types": ["attention" if count else "mamba" for count in kv_heads],
        "position_embedding_type": "rope" if uses_rope else "nope",
        "mamba_d_conv": file["ssm.conv_kernel"],
        "mamba_d_state": file["ssm.state_size"],
        "mamba_n_groups": file["ssm.group_count"],
        "mamba_n_heads": file["ssm.time_step_rank"],
        "mamba_d_head": file["ssm.inner_size"] // file["ssm.time_step_rank"],
        "mamba_expand": file["ssm.inner_size"] // common["hidden_size"],
    }


def _phi3(file: Hyperparameters, common: Config) -> Config:
    return {
        "model_type": "phi3",
        "rope_parameters": _rope(file, common, may_be_partial=True),
        "original_max_position_embeddings": file.get(
            "rope.scaling.original_context_length", file["context_length"]
        ),
        "sliding_window": file.get("attention.sliding_window") or None,
    }


def _glm(file: Hyperparameters, common: Config) -> Config:
    return {
        "model_type": "glm",
        "rope_parameters": _rope(file, common, may_be_partial=True),
        "attention_bias": _has_attention_bias(file),
    }


def _glm4(file: Hyperparameters, common: Config) -> Config:
    return _glm(file, common) | {"model_type": "glm4"}


def _glm4_moe(file: Hyperparameters, common: Config) -> Config:
    if file.get("expert_gating_func", _SIGMOID_GATING) != _SIGMOID_GATING:
        raise ValueError("its router does not use a sigmoid")
    return {
        **_glm(file, common),
        **_experts(file, "n_routed_experts"),
        "model_type": "glm4_moe",
        "moe_intermediate_size": file["expert_feed_forward_length"],
        "n_shared_experts": file["expert_shared_count"],
        "first_k_dense_replace": file.get("leading_dense_block_count", 0),
        "routed_scaling_factor": file.get("expert_weights_scale", 1.0),
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "n_group": file.get("expert_group_count", 1),
        "topk_group": file.get("expert_group_used_count", 1),
        "use_qk_norm": file.has_tensor("blk.0.attn_q_norm.weight"),
    }


def _gpt_oss(file: Hyperparameters, common: Config) -> Config:
    return _experts(file, "num_local_experts") | {
        "model_type": "gpt_oss",
        # Files from before the key `yarn_truncate` need the value that the model was trained with.
        "rope_parameters": {"truncate": False} | _rope(file, common),
        "intermediate_size": file["expert_feed_forward_length"],
        "layer_types": _sliding_layers(file, period=2),
        "sliding_window": file["attention.sliding_window"],
    }


@dataclass(frozen=True)
class Architecture:
    """An architecture has a config, and says what llama.cpp's converter did to its weights."""

    config: Callable[[Hyperparameters, Config], Config]
    pairs_rotary_halves: bool = False  # The two halves of each query and key were interleaved.
    adds_one_to_norms: bool = False  # A norm that computes `1 + w` has that sum stored.
    splits_interleaved_gate: bool = False  # The experts' gate and up rows alternate in the model.


ARCHITECTURES = {
    "llama": Architecture(_llama, pairs_rotary_halves=True),
    "mistral3": Architecture(_mistral3, pairs_rotary_halves=True),
    "qwen2": Architecture(_qwen2),
    "qwen2vl": Architecture(_qwen2),
    "qwen2moe": Architecture(_qwen2_moe),
    "qwen3": Architecture(_qwen3),
    "qwen3vl": Architecture(_qwen3),
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen3vlmoe": Architecture(_qwen3_moe),
    "qwen35": Architecture(_qwen3_5, adds_one_to_norms=True),
    "qwen35moe": Architecture(_qwen3_5_moe, adds_one_to_norms=True),
    "gemma3": Architecture(_gemma3, adds_one_to_norms=True),
    "gemma4": Architecture(_gemma4),
    "granite": Architecture(_granite, pairs_rotary_halves=True),
    "granitemoe": Architecture(_granite, pairs_rotary_halves=True),
    "granitehybrid": Architecture(_granite, pairs_rotary_halves=True),
    "phi3": Architecture(_phi3),
    "chatglm": Architecture(_glm),
    "glm4": Architecture(_glm4),
    "glm4moe": Architecture(_glm4_moe),
    "gpt-oss": Architecture(_gpt_oss, splits_interleaved_gate=True),
}
