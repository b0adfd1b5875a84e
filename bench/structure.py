"""Time the search for a model's structure at real sizes, from published configs and no weights."""

import argparse
import time
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from worker.model.spec import describe
from worker.model.tracing.structure import trace_structure

_MAX_SECONDS = 5  # The benchmark fails if a search takes longer.
_PROBE_TOKEN_IDS = list(range(17, 10, -1))
# These are the values of each model's published config.json that affect its structure.
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-05,
        "rope_scaling": {
            "factor": 8.0,
            "high_freq_factor": 4.0,
            "low_freq_factor": 1.0,
            "original_max_position_embeddings": 8192,
            "rope_type": "llama3",
        },
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "vocab_size": 128256,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "decoder_sparse_step": 1,
        "head_dim": 128,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "max_position_embeddings": 40960,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-06,
        "rope_theta": 1000000.0,
        "tie_word_embeddings": False,
        "vocab_size": 151936,
    },
}


def time_search(name: str, dtype: torch.dtype) -> float:
    """Print and return the CPU seconds of one search, at the model's full context length."""
    config = AutoConfig.for_model(**CONFIGS[name])
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    started = time.process_time()
    with torch.inference_mode():
        context = config.max_position_embeddings
        decoder = trace_structure(model, config, DynamicCache, _PROBE_TOKEN_IDS, context)
    seconds = time.process_time() - started
    print(f"| {name} | {str(dtype).removeprefix('torch.')} | {seconds:.1f} | {describe(decoder)} |")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CONFIGS))
    names = parser.parse_args().names
    torch.set_num_threads(1)
    print("| Config | Served in | CPU seconds | Parts |\n|---|---|---|---|")
    slowest = 0.0
    for name in names:
        for dtype in (torch.float32, torch.bfloat16):
            slowest = max(slowest, time_search(name, dtype))
    if slowest > _MAX_SECONDS:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
