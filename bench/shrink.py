"""A tiny random checkpoint of any built-in causal architecture."""

import contextlib
import copy
import re
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

VOCABULARY = 384
_MOST_PARAMETERS = 30_000_000
# The first pattern that a setting's name matches gives its value.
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
# Hybrids whose defaults have one kind of layer, or none.
_MIXES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
# For the first of these that the architecture accepts.
_VARIANTS: tuple[dict[str, int], ...] = (
    {},
    {r".*(key_value|kv)_(n_)?heads": 4},
    {r"num_heads": 8},
    {r".*(key_value|kv)_(n_)?heads": 4, r"head_dim": 8},
    {r"(num_hidden|num)_layers": 8},
)


def save_shrunk(kind: str, folder: Path) -> None:
    """Raises whatever the last attempt did, if none gives a model that generates."""
    for variant in _VARIANTS[:-1]:
        with contextlib.suppress(Exception):
            return _save(kind, folder, variant)
    return _save(kind, folder, _VARIANTS[-1])


def _save(kind: str, folder: Path, variant: dict[str, int]) -> None:
    cls = CONFIG_MAPPING[kind]
    values = _shrunk(
        cls().to_dict(), variant | {k: v for k, v in _SIZES.items() if k not in variant}
    )
    config = cls(
        **values | {"is_decoder": True} if "is_decoder" in values else values | _MIXES.get(kind, {})
    )
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{size} parameters are left")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():  # large enough that every part matters
        if parameter.is_floating_point():
            parameter.data += torch.randn_like(parameter) * 0.1
    ids, mask = torch.tensor([[5, 6, 7]] * 2), torch.tensor([[0, 1, 1], [1, 1, 1]])
    model.generate(ids, attention_mask=mask, max_new_tokens=2, do_sample=False)
    model.save_pretrained(folder)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _shrunk(values: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    depth = next((values[k] for k in ("num_hidden_layers", "num_layers") if k in values), None)
    small: dict[str, Any] = {}
    for name, value in values.items():
        size = next((n for pattern, n in sizes.items() if re.fullmatch(pattern, name)), None)
        if name == "per_layer_config":
            continue
        if isinstance(value, dict) and name.endswith("_config"):
            value = _shrunk(value, sizes)
        elif isinstance(value, list) and len(value) == depth:  # each kind of layer, in turn
            kinds = [item for i, item in enumerate(value) if item not in value[:i]]
            layers = _shrunk({"num_layers": 0}, sizes)["num_layers"]
            value = [size or kinds[i % len(kinds)] for i in range(layers)]
        elif size is not None and (type(value) in (int, list) or (value is None and _needed(name))):
            value = size
        small[name] = value
    return small


def _needed(name: str) -> bool:
    return name in (
        "num_key_value_heads",
        "head_dim",
        "num_experts",
        "n_routed_experts",
        "n_shared_experts",
        "num_experts_per_tok",
    )
