"""Shrink any of transformers' causal architectures to a tiny checkpoint with random weights."""

import contextlib
import copy
import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from bench.byte_tokenizer import save_byte_tokenizer

VOCABULARY = 384
_MAX_PARAMETERS = 30_000_000
_NOISE_SCALE = 0.1  # This much noise in the weights makes every part of the model matter.

# Architectures name the same size in many ways, such as `hidden_size`, `n_embd` and `d_model`.
# A config key gets the value of the first of these patterns that matches its whole name.
_SIZES = {
    r"(.*_)?vocab_size(_.*)?": VOCABULARY,
    r"(pad|bos|eos|decoder_start|mask|sep|cls|unk)_(token_id|index)": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"first_k_dense_replace|num_dense_layers|.*n_groups?|topk_group|.*shared_experts?": 1,
    r"(num_hidden|num|n|decoder|encoder|num_decoder)_layers?|max_window_layers": 4,
    r"(?!index).*(experts_per_tok(en)?|top_?k(_experts)?|moe_k)": 2,
    r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"(.*_)?(num_key_value|num_kv|kv_n)_heads": 2,
    r"(mamba_n|mamba_num|ssm_num)_heads": 8,
    r"(.*_)?(n|num|attention|value|key)_heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|d_head|head_size|kv_channels|d_state|state_size|lora_rank|chunk_size)": 16,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_inner|dff|d_ff|d_ssm)(_.*)?": 128,
    r"(attention_)?hidden_size|n_embd|d_model|lru_width": 64,
    r"(word_)?emb(ed|edding)?_(proj_)?(dim|size)": 64,
    r"hidden_size_per_layer_input": 16,
    r"sliding_window(_size)?|window_size": 24,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 256,
}
# The default configs of these hybrid models do not have both of their kinds of layer.
_HYBRID_LAYERS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
# Some architectures reject the sizes above, so these overrides are tried in turn.
_SIZE_OVERRIDES: tuple[dict[str, int], ...] = (
    {},
    {r".*(key_value|kv)_(n_)?heads": 4},
    {r"num_heads": 8},
    {r".*(key_value|kv)_(n_)?heads": 4, r"head_dim": 8},
    {r"(num_hidden|num)_layers": 8},
)
# These keys get a size even if the default config has None for them.
_REQUIRED_KEYS = (
    "num_key_value_heads",
    "head_dim",
    "num_experts",
    "n_routed_experts",
    "n_shared_experts",
    "num_experts_per_tok",
)


def save_shrunk(model_type: str, folder: Path) -> None:
    """Save a tiny checkpoint. If no sizes give a working model, raise the last attempt's error."""
    for overrides in _SIZE_OVERRIDES[:-1]:
        with contextlib.suppress(Exception):
            _save(model_type, folder, overrides)
            return
    _save(model_type, folder, _SIZE_OVERRIDES[-1])


def _save(model_type: str, folder: Path, overrides: dict[str, int]) -> None:
    config = _shrunk_config(model_type, overrides)
    with torch.device("meta"):
        parameter_count = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if parameter_count > _MAX_PARAMETERS:
        raise ValueError(f"{parameter_count} parameters are left")

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += torch.randn_like(parameter) * _NOISE_SCALE

    # Generating from a padded batch raises an error if the sizes do not suit the architecture.
    input_ids = torch.tensor([[5, 6, 7], [5, 6, 7]])
    attention_mask = torch.tensor([[0, 1, 1], [1, 1, 1]])
    model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=2, do_sample=False)
    model.save_pretrained(folder)
    save_byte_tokenizer(folder)


def _shrunk_config(model_type: str, overrides: dict[str, int]) -> PreTrainedConfig:
    sizes = dict(overrides)  # The first pattern that matches wins, so the overrides come first.
    for pattern, size in _SIZES.items():
        sizes.setdefault(pattern, size)
    config_class = CONFIG_MAPPING[model_type]
    values = _shrink_values(config_class().to_dict(), sizes)
    if "is_decoder" in values:
        values["is_decoder"] = True
    else:
        values.update(_HYBRID_LAYERS.get(model_type, {}))
    return config_class(**values)


def _shrink_values(values: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    """Return a config's values with each size replaced by a small one, in nested configs too."""
    layer_count = values.get("num_hidden_layers", values.get("num_layers"))
    shrunk: dict[str, Any] = {}
    for key, value in values.items():
        if key == "per_layer_config":
            continue
        size = _size_for(key, sizes)
        is_size = type(value) in (int, list) or (value is None and key in _REQUIRED_KEYS)
        if isinstance(value, dict) and key.endswith("_config"):
            shrunk[key] = _shrink_values(value, sizes)
        elif isinstance(value, list) and len(value) == layer_count:
            shrunk[key] = _shrink_per_layer_list(value, size, sizes)
        elif size is not None and is_size:
            shrunk[key] = size
        else:
            shrunk[key] = value
    return shrunk


def _shrink_per_layer_list(
    per_layer: list[object], size: int | None, sizes: dict[str, int]
) -> list[object]:
    """Return a value for each remaining layer: `size`, or else each distinct value in turn."""
    layer_count = _size_for("num_layers", sizes) or 0
    if size:
        return [size] * layer_count
    distinct = []
    for value in per_layer:
        if value not in distinct:
            distinct.append(value)
    return [distinct[index % len(distinct)] for index in range(layer_count)]


def _size_for(key: str, sizes: dict[str, int]) -> int | None:
    for pattern, size in sizes.items():
        if re.fullmatch(pattern, key):
            return size
    return None
