"""The Triton matmul and the grouped experts, beside exact values, in every format."""

import random

import gguf
import pytest
import torch

from bench.gpu.random_codes import FORMATS
from tests.quantizers import awq, chatglm, gptq
from tests.worker.gpu.conftest import GPU
from tests.worker.loading.gguf.writing import random_blocks
from worker.loading.gguf.blocks import KEPT_TYPES, read_blocks
from worker.quantization.layouts import take_matrix
from worker.quantization.linear.bnb import Int8Matrix
from worker.quantization.linear.torch_codes import CodedMatrix
from worker.quantization.scheme import Scheme

pytest.importorskip("triton")
from tests.worker.gpu.matmul_trials import (
    require_exact_product,
    try_bitsandbytes,
    try_experts,
    try_format,
)
from worker.runners.backends.triton.experts import sort_pairs
from worker.runners.backends.triton.matmul_kernel import NO_EXPERT

pytestmark = pytest.mark.slow

HALVES = [torch.float16, torch.bfloat16]
DEVICE = torch.device(GPU)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.sweep(every=6)
def test_random_shapes(name, seed, pretend_card):
    pretend_card(capability=(7, 5) if seed == 4 else (8, 0))
    try_format(name, seed, HALVES[seed % 2], GPU)


@pytest.mark.parametrize("block_type", sorted(KEPT_TYPES), ids=lambda kind: kind.name)
def test_the_values_of_the_gguf_package(block_type):
    torch.manual_seed(0)
    blocks = random_blocks(block_type, 40, 512)
    matrix = CodedMatrix(read_blocks(torch.from_numpy(blocks), block_type), DEVICE, torch.float16)
    values = torch.from_numpy(gguf.dequantize(blocks, block_type))
    require_exact_product([matrix], [values], 3, torch.float16)


@pytest.mark.parametrize(
    ("method", "quantizer", "settings"),
    [
        ("GPTQ", gptq, {"desc_act": True}),
        ("GPTQ", gptq, {"sym": True, "group_size": -1}),
        ("AWQ", awq, {"group_size": 32}),
        ("ChatGLM", chatglm, {}),
    ],
)
def test_saved_layouts(method, quantizer, settings):
    torch.manual_seed(0)
    values, tensors = quantizer(torch.randn(48, 384), **settings)
    codes = take_matrix(Scheme(method, 4, zeros_less_one=True), tensors).read()
    require_exact_product(
        [CodedMatrix(codes, DEVICE, torch.float16)], [values.float()], 3, HALVES[0]
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("quant_type", "blocksize", "nested"),
    [("nf4", 64, True), ("nf4", 128, False), ("fp4", 64, True)],
)
def test_the_values_of_bitsandbytes(quant_type, blocksize, nested, dtype):
    try_bitsandbytes(dtype, GPU, quant_type, blocksize, nested)


def test_llm_int8():
    torch.manual_seed(0)
    matrix = Int8Matrix.from_floats(torch.randn(70, 200).to(DEVICE))
    require_exact_product([matrix], [matrix.rows(torch.arange(70)).cpu()], 2, torch.float16)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["floats", "NF4", "MXFP4", "GPTQ with act-order", "FP8", "Q4_K"])
@pytest.mark.sweep(every=7)
def test_grouped_experts(name, seed):
    dtypes = [*HALVES, torch.float32] if name == "floats" else HALVES
    try_experts(name, seed, dtypes[seed % len(dtypes)], GPU)


@pytest.mark.parametrize("seed", range(12))
def test_each_pair_lands_once_in_a_block_of_its_expert(seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    num_experts, block_rows = dice.choice([2, 5, 33]), dice.choice([1, 8, 64])
    num_used = dice.randint(1, num_experts)
    expert_ids = torch.randint(num_used, (dice.choice([1, 9, 300]), 2))
    blocks = sort_pairs(expert_ids.to(GPU), num_experts, block_rows)
    owners = {}
    rows = blocks.sorted_pairs.view(-1, block_rows).tolist()
    for expert, pairs in zip(blocks.block_experts.tolist(), rows, strict=True):
        for pair in pairs if expert != NO_EXPERT else []:
            assert pair not in owners
            if pair != NO_EXPERT:
                owners[pair] = expert
    assert owners == dict(enumerate(expert_ids.flatten().tolist()))
