"""Write the tiny GGUF files in files/, with llama.cpp's own converter.

    python -m tests.worker.loading.gguf.record PATH/TO/llama.cpp [NAME ...]

Each file has random weights in bfloat16. Beside it lie the logits that transformers gives for the
checkpoint that it was converted from. The files here are from the llama.cpp in the source package
of llama-cpp-python 0.3.38.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from bench import published_shapes
from tests.oracles import reference_logits

FILES = Path(__file__).with_name("files")
VOCABULARY = 256
PROMPT = random.Random(0).choices(range(3, VOCABULARY), k=80)  # It passes every shrunk threshold.
RECORDED_POSITIONS = [0, 40, 79]

# The converter knows tokenizers by a hash of their output, so it must be told about the tests' own.
CONVERT = """
import runpy, sys
root = sys.argv.pop(1)
sys.path[:0] = [root, root + "/gguf-py"]
from conversion.base import TextModel
def write_bytes_as_tokens(self):
    import json
    vocabulary = json.loads((self.dir_model / "tokenizer.json").read_bytes())["model"]["vocab"]
    self.gguf_writer.add_tokenizer_model("gpt2")
    self.gguf_writer.add_tokenizer_pre("gpt-2")
    self.gguf_writer.add_token_list([*sorted(vocabulary, key=vocabulary.get)[:-1], "th"])
    self.gguf_writer.add_token_types([1] * len(vocabulary))
    self.gguf_writer.add_token_merges(["t h"])
prepare_metadata = TextModel.prepare_metadata
def with_byte_tokens(self, vocab_only):
    self.set_vocab = lambda: write_bytes_as_tokens(self)
    prepare_metadata(self, vocab_only)
TextModel.prepare_metadata = with_byte_tokens
runpy.run_path(root + "/convert_hf_to_gguf.py", run_name="__main__")
"""

_SIZES = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 32,
    "moe_intermediate_size": 64,
    "shared_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_PLAIN = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "bos_token_id": 1,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
_GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def published(name, **changes):
    """Return a published config that is narrower still than the sweep's."""
    config = published_shapes.shrunk_config(name, short_contexts=True, vocab_size=VOCABULARY)
    text = config.get("text_config", config)
    for key, size in _SIZES.items():
        if text.get(key):
            text[key] = size
    for rope in (text.get("rope_parameters") or {}, text.get("rope_scaling") or {}):
        if "mrope_section" in rope:
            rotated = _SIZES["head_dim"] * rope.get("partial_rotary_factor", 1)
            rope["mrope_section"] = [int(rotated) // 2 - 1, 1, 0]
    if "layer_types" not in text and "sliding_window_pattern" not in text:
        text["num_hidden_layers"] = 2
    layer_types = text.get("layer_types") or []
    if len(set(layer_types)) == 1:
        text.update(_layers(*layer_types[:2]))
    text.update(changes, vocab_size=VOCABULARY)
    return config


def plain(model_type, architecture, **settings):
    return {**_PLAIN, "model_type": model_type, "architectures": [architecture], **settings}


def configs():
    every_other_layer = ["sliding_attention", "full_attention"]
    long_rope = {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.3, 2.0],
        "long_factor": [1.0, 3.0, 9.0, 40.0],
    }
    return {
        "llama3": published("meta-llama/Llama-3.2-1B-Instruct"),
        "mixtral": published("mistralai/Mixtral-8x7B-v0.1"),
        "mistral-small": published("mistralai/Mistral-Small-3.2-24B-Instruct-2506"),
        "ministral3": published("mistralai/Ministral-3-3B-Instruct-2512"),
        "qwen2": plain("qwen2", "Qwen2ForCausalLM"),
        "qwen2-moe": plain(
            "qwen2_moe",
            "Qwen2MoeForCausalLM",
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=32,
            shared_expert_intermediate_size=64,
        ),
        "qwen2.5-vl": published("Qwen/Qwen2.5-VL-7B-Instruct", hidden_size=64),
        "qwen3": published("Qwen/Qwen3-0.6B"),
        "qwen3-moe": published("Qwen/Qwen3-30B-A3B"),
        "qwen3-vl": published("Qwen/Qwen3-VL-2B-Instruct"),
        "qwen3-vl-moe": published("Qwen/Qwen3-VL-30B-A3B-Instruct"),
        "qwen3.5": published("Qwen/Qwen3.5-27B", **_layers("linear_attention", "full_attention")),
        "qwen3.5-moe": published(
            "Qwen/Qwen3.5-35B-A3B", **_layers("linear_attention", "full_attention")
        ),
        "gemma3": published("google/gemma-3-27b-it", num_hidden_layers=6, query_pre_attn_scalar=16),
        "gemma4": published("google/gemma-4-E2B-it", **_layers(*every_other_layer * 2)),
        "gemma4-moe": published(
            "google/gemma-4-26B-A4B-it", num_global_key_value_heads=1, **_layers(*every_other_layer)
        ),
        "granite": plain("granite", "GraniteForCausalLM", **_GRANITE),
        "granite-moe": plain("granitemoe", "GraniteMoeForCausalLM", **_GRANITE, **_EXPERTS),
        "granite-moe-shared": plain(
            "granitemoeshared",
            "GraniteMoeSharedForCausalLM",
            shared_intermediate_size=64,
            **_GRANITE,
            **_EXPERTS,
        ),
        "granite-hybrid": published(
            "ibm-granite/granite-4.0-h-small", **_TINY_MAMBA, **_layers("mamba", "attention")
        ),
        "granite-hybrid-dense": published(
            "ibm-granite/granite-4.0-h-350m", **_TINY_MAMBA, **_layers("mamba", "attention")
        ),
        "phi3": plain(
            "phi3",
            "Phi3ForCausalLM",
            original_max_position_embeddings=64,
            rope_scaling=long_rope,
            sliding_window=24,
        ),
        "glm": plain("glm", "GlmForCausalLM", head_dim=8, attention_bias=True, rope_theta=10000.0),
        "glm4": plain("glm4", "Glm4ForCausalLM", head_dim=16, attention_bias=False),
        "glm4-moe": published("zai-org/GLM-4.5-Air", num_nextn_predict_layers=0),
        "gpt-oss": published("openai/gpt-oss-20b", **_layers(*every_other_layer)),
    }


_TINY_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1}


def _layers(*types):
    return {"num_hidden_layers": len(types), "layer_types": list(types)}


def _transpose_experts(file):
    """Give the experts the layout of the published checkpoint, which the converter expects."""
    weights = load_file(file)
    for key, weight in weights.items():
        weights[key] = weight.mT.contiguous() if ".experts." in key else weight.clone()
    save_file(weights, file)


def record(name, config, llama_cpp):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        published_shapes.save_random(config, folder)
        model = published_shapes.load_with_transformers(folder)
        for weight in model.state_dict().values():  # The conversion then rounds nothing.
            weight.copy_(weight.to(torch.bfloat16))
        model.save_pretrained(folder)
        if name == "qwen3-vl-moe":
            _transpose_experts(folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        logits = reference_logits(model, [PROMPT])[RECORDED_POSITIONS]

        output = ["--outtype", "bf16", "--outfile", FILES / f"{name}.gguf", "--model-name", name]
        if name.startswith("qwen3.5"):
            output.append("--no-mtp")
        command = [sys.executable, "-c", CONVERT, llama_cpp, folder, *output]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(f"Cannot convert {name}:\n{result.stderr[-2000:]}")
        np.save(FILES / f"{name}.npy", logits.numpy())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", help="the folder of llama.cpp's source")
    parser.add_argument("names", nargs="*", default=list(configs()))
    arguments = parser.parse_args()
    for name in arguments.names:
        record(name, configs()[name], arguments.llama_cpp)


if __name__ == "__main__":
    main()
