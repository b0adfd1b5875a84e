"""The policy gives each parameter its format, and the loader follows it."""

import pytest
import torch

from tests.support import save_tiny
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.hardware import find_hardware
from worker.loading.model import load_model
from worker.options import WorkerOptions
from worker.quantization.linear.formats import NativeFormat
from worker.quantization.policy import (
    MatmulBackend,
    ParameterRole,
    QuantizationPolicy,
    WeightFormat,
)

INT4 = WeightFormat.INT4
INT8 = WeightFormat.INT8
FLOAT = WeightFormat.BFLOAT16


@pytest.mark.parametrize(
    ("role", "prequantized", "on_cpu", "with_bitsandbytes"),
    [
        (ParameterRole.LINEAR, False, INT4, INT4),
        (ParameterRole.LINEAR, True, INT8, FLOAT),
        (ParameterRole.EXPERTS, False, INT4, INT4),
        (ParameterRole.LM_HEAD, False, INT8, FLOAT),
        (ParameterRole.ADAPTER_LINEAR, False, INT8, FLOAT),
        (ParameterRole.OTHER, False, FLOAT, FLOAT),
    ],
)
def test_formats_of_an_int4_model(role, prequantized, on_cpu, with_bitsandbytes):
    def format_on(backend):
        return QuantizationPolicy(INT4, FLOAT, backend, prequantized).format_of(role)

    assert format_on(MatmulBackend.NATIVE) is on_cpu
    assert format_on(MatmulBackend.TORCH_CPU) is on_cpu
    assert format_on(MatmulBackend.BITSANDBYTES) is with_bitsandbytes


@pytest.mark.parametrize("role", ParameterRole)
def test_a_float_model_has_no_quantized_parameter(role):
    assert QuantizationPolicy(FLOAT, FLOAT, MatmulBackend.NATIVE).format_of(role) is FLOAT


def load_on_cpu(folder, **options):
    classes = ModelClasses(Checkpoint.find(str(folder)), trusted=False)
    return load_model(classes, find_hardware("cpu", None), WorkerOptions(**options))


@pytest.mark.parametrize("tied", [False, True])
def test_the_loader_packs_what_the_plan_counted(tmp_path, monkeypatch, tied):
    folder, _ = save_tiny(tmp_path, "llama", tie_word_embeddings=tied, num_key_value_heads=4)
    loaded = load_on_cpu(folder, dtype="int4")
    decoder = loaded.model.model
    lm_head = loaded.model.lm_head.weight.matrix
    embedding = decoder.embed_tokens.weight.matrix
    assert decoder.layers[0].mlp.up_proj.weight.matrix.format is NativeFormat.NIBBLE
    assert lm_head.format is NativeFormat.PLANES
    if tied:
        assert embedding is lm_head
    else:
        assert embedding.format is NativeFormat.F32

    held = {getattr(parameter, "matrix", parameter) for parameter in loaded.model.parameters()}
    held_bytes = sum(weight.nbytes for weight in [*held, *loaded.model.buffers()])
    assert loaded.plan.weight_bytes == held_bytes

    monkeypatch.setattr("worker.loading.model._with_measured_sizes", lambda plan, *_: plan)
    # The plan leaves out the lm_head's norm for each row, which counts only in so narrow a model.
    planned_bytes = load_on_cpu(folder, dtype="int4").plan.weight_bytes + 4 * lm_head.shape[0]
    assert held_bytes == pytest.approx(planned_bytes, 0.01)


@pytest.mark.parametrize(
    ("dtype", "kernels", "activation_dtype", "kv_cache_dtype"),
    [
        ("float32", "auto", torch.float32, torch.float32),
        ("bfloat16", "auto", torch.bfloat16, torch.float16),
        ("int4", "auto", torch.float32, torch.float16),
        ("int8", "torch", torch.float32, torch.float32),
        ("int4", "bitsandbytes", torch.bfloat16, torch.bfloat16),
    ],
)
def test_the_types_of_activations_and_kv_cache(
    tmp_path, dtype, kernels, activation_dtype, kv_cache_dtype
):
    folder, model = save_tiny(tmp_path, "llama")
    model.bfloat16().save_pretrained(folder)
    loaded = load_on_cpu(folder, dtype=dtype, kernels=kernels)
    hidden_states = loaded.model.model(torch.tensor([[5, 6]])).last_hidden_state
    assert loaded.plan.activation_dtype == hidden_states.dtype == activation_dtype
    assert loaded.plan.kv_cache_dtype == kv_cache_dtype
