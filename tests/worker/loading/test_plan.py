"""The load plan chooses a weight format that fits, and splits the layers over the devices."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from worker import LoadError
from worker.loading.hardware import Hardware
from worker.loading.plan import make_plan
from worker.options import WorkerOptions
from worker.quantization.policy import MatmulBackend, WeightFormat
from worker.runners.capacity import Footprint, MemoryBudget

GB = 10**9


def llama_skeleton(**sizes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes))


@pytest.fixture(scope="module")
def llama_7b():
    return llama_skeleton()


@pytest.fixture(scope="module")
def llama3_8b():
    return llama_skeleton(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)


def hardware_of(names, *budgets, bfloat16=True):
    return Hardware(tuple(map(torch.device, names.split(","))), budgets, bfloat16)


def plan_for(skeleton, hardware, *, requested="auto", stored):
    backend = MatmulBackend.NATIVE if hardware.kind == "cpu" else MatmulBackend.BITSANDBYTES
    return make_plan(
        skeleton, hardware, backend, requested=requested, stored_floats=WeightFormat(stored)
    )


@pytest.mark.parametrize(
    ("hardware", "weight_format", "float_dtype"),
    [
        (hardware_of("cuda:1", 24 * GB), "bfloat16", torch.bfloat16),
        (hardware_of("cuda:1", 24 * GB, bfloat16=False), "float16", torch.float16),
        # Here the weights would fit in bfloat16, but the KV cache would not.
        (hardware_of("cuda:1", 16 * GB), "int4", torch.bfloat16),
        (hardware_of("cuda:1", 8 * GB, bfloat16=False), "int4", torch.float16),
        (hardware_of("cpu", 12 * GB), "int8", torch.bfloat16),
        (hardware_of("cpu", 7 * GB), "int4", torch.bfloat16),
    ],
)
def test_auto_dtype(llama_7b, hardware, weight_format, float_dtype):
    plan = plan_for(llama_7b, hardware, stored="bfloat16")
    assert plan.weight_format.value == weight_format
    assert plan.float_dtype == float_dtype
    assert plan.device_map == {"": hardware.name}


def test_a_float16_checkpoint_keeps_float16_beside_its_nf4(llama_7b):
    plan = plan_for(llama_7b, hardware_of("cuda:0", 9 * GB), requested="int4", stored="float16")
    assert plan.float_dtype == torch.float16


def test_layers_are_split_over_the_listed_gpus(llama_7b):
    plan = plan_for(llama_7b, hardware_of("cuda:3,cuda:1", 10 * GB, 20 * GB), stored="float16")
    devices = [str(plan.device_of(f"model.layers.{i}.mlp.up_proj.weight")) for i in range(32)]
    assert devices == ["cuda:3"] * 10 + ["cuda:1"] * 22
    assert str(plan.device_of("lm_head.weight")) == "cuda:3"


@pytest.mark.parametrize("context", [8192, 60_000, 100_000, 110_000, 120_000])
def test_the_budget_holds_on_each_gpu(llama3_8b, context):
    gpu_bytes = int(11.5 * GB)
    gpus = hardware_of("cuda:0,cuda:1", gpu_bytes, gpu_bytes)
    plan = plan_for(llama3_8b, gpus, requested="int4", stored="bfloat16")
    options = WorkerOptions(max_model_len=context)
    budget = MemoryBudget(context, gpus.devices, gpus.budgets, plan, options)
    kv_bytes_per_layer = 2 * 8 * 128 * 2  # A token has a key and a value of 8 heads, in 16 bits.
    footprint = Footprint(32 * kv_bytes_per_layer)
    if context > 110_000:
        with pytest.raises(LoadError, match="The cache has room for"):
            budget.capacity(footprint)
        return
    num_tokens = budget.capacity(footprint).num_pages * 16
    assert num_tokens >= context
    layer_devices = [plan.device_of(f"model.layers.{i}") for i in range(32)]
    for device, weight_bytes in zip(gpus.devices, plan.weight_bytes_per_device, strict=True):
        cache_bytes = num_tokens * layer_devices.count(device) * kv_bytes_per_layer
        assert weight_bytes + cache_bytes <= 0.9 * gpu_bytes


def test_what_lies_outside_the_layers_must_fit_on_the_first_gpu(llama_7b):
    with pytest.raises(LoadError, match="cuda:0 must hold 524"):
        plan_for(llama_7b, hardware_of("cuda:0,cuda:1", GB // 2, 40 * GB), stored="float16")
