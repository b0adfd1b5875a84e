"""These compare the Triton matmul with exact values, on shapes that a seed picks.

They need no pytest, so that `python -m bench.gpu` can run them too.
"""

import random

import torch

from bench.gpu.random_codes import FORMATS, random_codes
from worker.model import reference
from worker.model.spec import MLP, MoE, Projection
from worker.quantization.linear.bnb import Nf4Matrix
from worker.quantization.linear.tensor import PackedTensor
from worker.quantization.linear.torch_codes import CodedMatrix
from worker.quantization.scales import bitsandbytes_functions
from worker.runners.backends.torch.comparison import require_close
from worker.runners.backends.triton.experts import GroupedExperts
from worker.runners.backends.triton.matmul import Matmul

# The interpreter cuts off the bits that bfloat16 lacks, where a GPU rounds.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def require_exact_product(matrices, values, num_rows, dtype, has_bias=False, num_splits=1):
    """Multiply by some matrices in one launch. `values` has their weights on the host."""
    device = matrices[0].device
    biases = [torch.randn(len(each)).to(dtype) * has_bias for each in values]
    weights = []
    for matrix, bias in zip(matrices, biases, strict=True):
        weights.append(matrix.device_weight().with_bias(bias.to(device) if has_bias else None))
    matmul = Matmul(weights, dtype)
    x = torch.randn(num_rows, values[0].shape[1]).to(dtype)
    actual = matmul(x.to(device), matmul.launches(num_rows)[0]._replace(num_splits=num_splits))
    expected = x.float() @ torch.cat(values).T + torch.cat(biases)
    require_close(actual.cpu(), expected, TOLERANCE[dtype])


def try_format(name, seed, dtype, device):
    dice = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    multiple = FORMATS[name].width_multiple
    num_inputs = -(-dice.choice([64, 250, 512, 840]) // multiple) * multiple
    sizes = [dice.choice([24, 64, 130]) for _ in range(dice.choice([1, 2, 3]))]
    codes = [random_codes(name, size, num_inputs) for size in sizes]
    require_exact_product(
        [CodedMatrix(each, torch.device(device), dtype) for each in codes],
        [each.all_values() for each in codes],
        num_rows=dice.choice([1, 5, 16, 23, 70]),
        dtype=dtype,
        has_bias=dice.choice([False, True]),
        num_splits=dice.choice([1, 2, 5]),
    )


def try_bitsandbytes(dtype, device, quant_type="nf4", blocksize=64, nested=True):
    """Its blocks of scales cross rows, and each matrix has an offset of its own."""
    torch.manual_seed(0)
    matrices = []
    for num_outputs, spread in ((150, 1), (24, 0.3)):
        weight = (torch.randn(num_outputs, 384) * spread).to(device, dtype)
        codes, state = bitsandbytes_functions().quantize_4bit(
            weight, blocksize=blocksize, compress_statistics=nested, quant_type=quant_type
        )
        matrices.append(Nf4Matrix(codes, state, dtype))
    values = [matrix.rows(torch.arange(matrix.shape[0])).float().cpu() for matrix in matrices]
    require_exact_product(matrices, values, 9, dtype, num_splits=2)


def random_moe(name, seed, dtype, device, width=None, num_experts=None):
    """Return a layer's experts in a format, which may be "floats", and the same in float32."""
    dice = random.Random(f"{name} {seed}")
    multiple = FORMATS[name].width_multiple if name in FORMATS else 1
    hidden, inner = (width or max(multiple, dice.choice([32, 96])) for _ in range(2))
    num_experts = num_experts or dice.choice([3, 6, 40])
    up_sizes = dice.choice([[2 * inner], [inner, inner]])
    has_bias = dice.choice([False, True])
    is_transposed = dice.choice([False, True])

    def projections(num_outputs, num_inputs):
        if name == "floats":
            values = (torch.randn(num_outputs, num_inputs) / num_inputs**0.5).to(dtype)
            weight = values.T.contiguous().to(device).T if is_transposed else values.to(device)
        else:
            codes = random_codes(name, num_outputs, num_inputs)
            values = codes.all_values()
            weight = PackedTensor(CodedMatrix(codes, torch.device(device), dtype), dtype, False)
        bias = torch.randn(num_outputs).to(dtype) if has_bias else None
        sizes = (num_inputs, num_outputs)
        return (
            Projection("", None, *sizes, weight, bias.to(device) if has_bias else None),
            Projection("", None, *sizes, values.float(), bias.float() if has_bias else None),
        )

    experts = ([], [])
    for _ in range(num_experts):
        ups = zip(*[projections(size, hidden) for size in up_sizes], strict=True)
        for kind, up, down in zip(experts, ups, projections(hidden, inner), strict=True):
            kind.append(MLP(up, down, "silu", gate_half=0))
    top_k = dice.choice([1, 2, 3])
    return [MoE(None, tuple(each), top_k, sigmoid=False, renormalize=False) for each in experts]


def try_experts(name, seed, dtype, device):
    torch.manual_seed(seed)
    moe, exact = random_moe(name, seed, dtype, device)
    num_tokens = random.Random(seed).choice([1, 7] if len(moe.experts) > 8 else [1, 7, 130])
    x = torch.randn(num_tokens, moe.experts[0].down.out_features).to(dtype)
    # The first experts are chosen most, so that they fill several blocks.
    scores = torch.rand(num_tokens, len(moe.experts)) * torch.linspace(1, 0.5, len(moe.experts))
    weights, expert_ids = scores.topk(moe.top_k)
    grouped = GroupedExperts(moe, dtype, reference.activate)
    actual = grouped(x.to(device), expert_ids.to(device), weights.to(device))
    ops = reference.TORCH_OPERATIONS
    expected = reference.loop_over_experts(exact, x.float(), expert_ids, weights, ops)
    require_close(actual.cpu(), expected, 3 * TOLERANCE[dtype])
