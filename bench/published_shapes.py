"""Shrink a published config to a small checkpoint with random weights.

Only the counts and the widths shrink. The context, the head sizes, the windows, the RoPE settings,
the kinds of layer and the wrapper class stay as they were published, and so does the file's shape.
"""

import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedModel

from bench.byte_tokenizer import save_byte_tokenizer
from bench.shrink import VOCABULARY

CONFIG_FOLDER = Path(__file__).with_name("published_configs")

Config = dict[str, Any]

_MIN_LAYERS = 6
_NUM_HEADS = 4
_HIDDEN_SIZE = 128
_BIAS_NOISE = 0.02
_FINAL_NORM_WEIGHT = re.compile(r"model\.(norm|norm_f|embedding_norm)\.weight$")
# These weights are made small, or a random model would amplify rounding as no trained one does.
_DAMPED_WEIGHT = re.compile(
    r"""
    q_norm | q_proj                               # Attention is less sharp.
    | experts\.(down_proj|output) | layernorm_2   # It matters less which experts win a near tie.
    """,
    re.VERBOSE,
)
# A field whose whole name matches a pattern is reduced to at most that pattern's number.
_LIMITS = {
    r"(pad|bos|eos)_token_id": 1,
    r"(.*_)?intermediate_size(_mlp)?|block_ff_dim": 128,
    r"(num|n)_(local_|routed_)?experts": 16,
    r"num_experts_per_tok|experts_per_token|top_k_experts": 3,
    r"n_group": 4,
    r"topk_group|n_groups|num_kv_shared_layers|num_global_key_value_heads": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"linear_num_key_heads": 2,
    r"linear_num_value_heads|mamba_num_heads": 4,
    r"q_lora_rank|moe_latent_size|hidden_size_per_layer_input": 64,
}
_TOWER_LIMITS = {
    r"depth|num_hidden_layers": 1,
    r"hidden_size|intermediate_size|output_proj_dims|position_embedding_size": 64,
    r"num_(attention_|key_value_)?heads": 2,
}
# These limits make it cheap to pass a window or an original context.
_SHORT_CONTEXT_LIMITS = {
    r"sliding_window|attention_chunk_size": 24,
    r"original_max_position_embeddings": 64,
}


def model_names() -> list[str]:
    """Return the hub ids of the models whose configs are here."""
    return sorted(path.stem.replace("--", "/") for path in CONFIG_FOLDER.glob("*.json"))


def published_config(name: str) -> Config:
    """Return a model's config, without what refers to its own code and its quantized weights."""
    config: Config = json.loads((CONFIG_FOLDER / f"{name.replace('/', '--')}.json").read_bytes())
    config.pop("auto_map", None)
    config.pop("quantization_config", None)
    return config


def shrunk_config(
    name: str, *, short_contexts: bool = False, vocab_size: int = VOCABULARY
) -> Config:
    """Return a small config. With `short_contexts`, windows and original contexts shrink too."""
    config = published_config(name)
    text = config.get("text_config", config)
    _shrink_layers(text)
    _shrink_heads(text)
    # Placeholder tokens come to lie just outside the vocabulary, so no reply contains one.
    _apply_limits(config, {**_LIMITS, r"vocab_size.*|.*_token_(id|index)": vocab_size})
    if short_contexts:
        _apply_limits(text, _SHORT_CONTEXT_LIMITS)
    for key in ("vision_config", "audio_config"):
        if tower := config.get(key):
            _apply_limits(tower, _TOWER_LIMITS)
    return config


def longest_threshold(config: Config) -> int:
    """Return the length past which every window is full and any original context is exceeded."""
    lengths = [0]
    for key, value in config.items():
        if isinstance(value, dict):
            lengths.append(longest_threshold(value))
        elif isinstance(value, int) and _limit_for(key, _SHORT_CONTEXT_LIMITS) is not None:
            is_within_context = value < config.get("max_position_embeddings", math.inf)
            lengths.append(value if is_within_context else 0)
    return max(lengths)


def model_class_of(folder: Path) -> Any:
    """Return the class that a checkpoint names, as transformers has it."""
    config = AutoConfig.from_pretrained(folder)
    named = getattr(transformers, (config.architectures or [""])[0], None)
    return named or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def load_with_transformers(folder: Path) -> PreTrainedModel:
    return model_class_of(folder).from_pretrained(folder, dtype=torch.float32)


def save_random(config: Config, folder: Path) -> None:
    """Save a float32 checkpoint, in which every weight is random enough to matter."""
    config = {**config, "dtype": "float32", "torch_dtype": "float32"}
    folder.mkdir(parents=True, exist_ok=True)
    config_file = folder / "config.json"
    config_file.write_text(json.dumps(config))
    torch.manual_seed(0)
    model: PreTrainedModel = model_class_of(folder)._from_config(
        AutoConfig.from_pretrained(folder), dtype=torch.float32
    )
    _randomize(model)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    config_file.write_text(json.dumps(config))  # Saving has rewritten it in today's form.
    save_byte_tokenizer(folder)


def _randomize(model: PreTrainedModel) -> None:
    for name, weight in model.state_dict().items():
        if not weight.is_floating_point() or weight.dim() == 0:
            continue
        noise_scale = _BIAS_NOISE if name.endswith("bias") else min(0.1, weight.shape[-1] ** -0.5)
        weight += torch.randn_like(weight) * noise_scale
        if _DAMPED_WEIGHT.search(name):
            weight *= 0.2
        if _FINAL_NORM_WEIGHT.search(name):
            # Otherwise a model with a tied lm_head would only ever repeat its last token.
            weight.normal_(std=1.5)


def _shrink_layers(text: Config) -> None:
    """Keep a few layers, among which there is one of each kind."""
    count = text["num_hidden_layers"]
    patterns = {}
    for key, value in text.items():
        if isinstance(value, list | str) and len(value) == count and key != "model_type":
            patterns[key] = value
    if not patterns:
        text["num_hidden_layers"] = _MIN_LAYERS
        return

    kinds = list(zip(*patterns.values(), strict=True))
    kept = [kind for kind, _ in itertools.groupby(kinds)]  # Each run of like layers becomes one.
    length = _MIN_LAYERS
    while set(kept[:length]) != set(kinds):
        length += 1
    kept = list(itertools.islice(itertools.cycle(kept), length))
    text["num_hidden_layers"] = length
    for (key, original), values in zip(patterns.items(), zip(*kept, strict=True), strict=True):
        text[key] = "".join(values) if isinstance(original, str) else list(values)


def _shrink_heads(text: Config) -> None:
    """Keep a few heads of the published size."""
    num_heads = text["num_attention_heads"]
    is_grouped = text.get("num_key_value_heads", num_heads) < num_heads
    hidden_size = _HIDDEN_SIZE
    if not text.get("head_dim") and "kv_lora_rank" not in text:
        hidden_size = text["hidden_size"] // num_heads * _NUM_HEADS
    text["hidden_size"] = hidden_size
    text["num_attention_heads"] = _NUM_HEADS
    text["num_key_value_heads"] = _NUM_HEADS // 2 if is_grouped else _NUM_HEADS
    if "mamba_d_head" in text:
        text["mamba_n_heads"] = text["mamba_expand"] * hidden_size // text["mamba_d_head"]


def _limit_for(key: str, limits: dict[str, int]) -> int | None:
    for pattern, limit in limits.items():
        if re.fullmatch(pattern, key):
            return limit
    return None


def _apply_limits(config: Config, limits: dict[str, int]) -> None:
    for key, value in config.items():
        limit = _limit_for(key, limits)
        if isinstance(value, dict):
            _apply_limits(value, limits)
        elif limit is not None and type(value) is int:
            config[key] = min(value, limit)
        elif limit is not None and isinstance(value, list):
            config[key] = [min(item, limit) for item in value]
