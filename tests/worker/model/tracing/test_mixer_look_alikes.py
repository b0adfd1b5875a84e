"""Code that is almost one of the newer parts is declined. Each case changes a published family."""

import pytest
import torch
import transformers

from bench.published_shapes import shrunk_config
from worker.compat.imports import CustomCode
from worker.compat.shims import Shims
from worker.model.spec import UnsupportedError, describe
from worker.model.tracing.structure import trace_structure

pytestmark = pytest.mark.slow

# `change` gets the positional input and the output of each module whose name ends in `target`.
SOURCE = """
import torch, transformers

def change(module, args, y):
    x = args[0] if args else None
    return {expression}

class Own(transformers.{base}):
    def __init__(self, config):
        super().__init__(config)
        for name, module in self.named_modules():
            if name.endswith("{target}"):
                module.register_forward_hook(change)
"""
DELTA_RULE = "Qwen/Qwen3.5-0.8B"
MAMBA = "ibm-granite/granite-4.0-h-350m"
SHORT_CONV = "LiquidAI/LFM2.5-350M"
LATENT = "deepseek-ai/DeepSeek-V3"
GPT_OSS = "openai/gpt-oss-20b"
GEMMA = "google/gemma-4-E2B-it"


@torch.inference_mode()
def trace(folder, name, target="nothing", expression="y", **values):
    published = shrunk_config(name, short_contexts=True)
    config = transformers.AutoConfig.for_model(**published.get("text_config", published) | values)
    base = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    (folder / "own.py").write_text(SOURCE.format(base=base, target=target, expression=expression))
    model = CustomCode(folder, Shims()).find_class("own.Own")(config).float().eval()

    def new_cache():
        return transformers.DynamicCache(config=config)

    return trace_structure(model, config, new_cache, list(range(17, 10, -1)), context=4096)


@pytest.mark.parametrize("name", [DELTA_RULE, MAMBA, SHORT_CONV, LATENT, GPT_OSS, GEMMA])
@pytest.mark.sweep(every=3)
def test_the_unchanged_code_is_accepted(tmp_path, name):
    assert "layers" in describe(trace(tmp_path, name))


@pytest.mark.parametrize(
    ("name", "target", "expression", "reason"),
    [
        (DELTA_RULE, "in_proj_b", "y * 1.01", "no supported part computes"),
        (DELTA_RULE, "in_proj_a", "y + 0.1 if y.shape[1] == 1 else y", "computes the input of"),
        (DELTA_RULE, "in_proj_z", "y * 2 if y.shape[1] > 300 else y", "about 300 tokens"),
        (DELTA_RULE, "in_proj_qkv", "y.clamp(-40, 40)", "on large values"),
        (DELTA_RULE, "4.linear_attn.in_proj_b", "-y", "no supported part computes"),
        (MAMBA, "in_proj", "y.tanh()", "no supported part computes"),
        (SHORT_CONV, "in_proj", "y.clamp(max=30)", "on large values"),
        (LATENT, "kv_b_proj", "y.clamp(-40, 40)", "on large values"),
        (LATENT, "kv_a_proj_with_mqa", "y * 1.01 if y.shape[1] == 1 else y", "tokens"),
        (GEMMA, "2.per_layer_input_gate", "y * 1.01", "per_layer_projection"),
        (GEMMA, "embed_tokens_per_layer", "y * (x != 9)[..., None]", "uses token ids"),
    ],
)
def test_a_changed_mixer_is_declined(tmp_path, name, target, expression, reason):
    with pytest.raises(UnsupportedError, match=reason):
        trace(tmp_path, name, target, expression)


@pytest.mark.parametrize("limits", [(0.001, float("inf")), (0.0, 100.0)])
def test_a_limit_on_mambas_time_step_is_declined(tmp_path, limits):
    with pytest.raises(UnsupportedError):
        trace(tmp_path, MAMBA, time_step_limit=limits)
