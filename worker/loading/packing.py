"""Moving a model's weights into the CPU kernels' formats, one layer at a time."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import tqdm

from worker.errors import LoadError
from worker.kernels.library import Kernels
from worker.loading.introspection import (
    CausalModel,
    expert_stacks,
    find_embedding,
    find_head,
    is_linear,
)
from worker.loading.plan import QUANTIZED
from worker.loading.watch import on_arrival
from worker.quantization import scales as quantize
from worker.quantization.linear.matrix import Matrix, NativeMatrix, TorchMatrix, native_format
from worker.quantization.linear.tensor import PackedStack, PackedTensor
from worker.quantization.saved import saved_matrix
from worker.quantization.scales import BLOCK


def pack_model(model: CausalModel, dtype: str, kernels: Kernels | None) -> None:
    """Replace each linear weight. The originals are mapped from disk, and go as they are read."""
    head, embedding = find_head(model), find_embedding(model)
    linears = [(name, module) for name, module in model.named_modules() if is_linear(module)]
    floats = torch.float32 if dtype in QUANTIZED else embedding.weight.dtype
    table, tied = embedding.weight, None
    for name, module in tqdm(linears, desc="Packing weights"):
        transposed = isinstance(module, Conv1D)
        own = "int8" if module is head and dtype == "int4" else dtype
        matrix = pack_matrix(name, module.weight, transposed, own, kernels)
        tied = matrix if module.weight is table else tied
        _install(module, PackedTensor(matrix, floats, transposed))
    if kernels:
        own = dtype if saved_matrix(table) else "float"
        matrix = tied or pack_matrix("embedding", table, False, own, kernels)
        _install(embedding, PackedTensor(matrix, floats, False))
    use_packed_experts(model)
    detach_the_rest(model, floats if dtype in QUANTIZED else None)


def pack_experts_on_arrival(model: nn.Module, dtype: str, kernels: Kernels | None) -> None:
    """transformers stacks a layer's experts in memory as it loads, so they cannot wait."""

    def stack(own: dict[str, bool], name: str, weight: Tensor) -> Tensor:
        floats = torch.float32 if dtype in QUANTIZED else weight.dtype
        each = (weight.detach()[index] for index in range(len(weight)))
        matrices = (pack_matrix(name, w, own[name], dtype, kernels) for w in each)
        return PackedStack([PackedTensor(matrix, floats, own[name]) for matrix in matrices])

    for module in model.modules():
        if own := expert_stacks(module):
            on_arrival(module, own, partial(stack, own))


def use_packed_experts(model: CausalModel) -> None:
    if any(isinstance(weight, PackedStack) for weight in model.parameters()):
        model.set_experts_implementation("eager")  # the others take the whole stack at once


def pack_matrix(
    name: str, weight: Tensor, transposed: bool, dtype: str, kernels: Kernels | None
) -> Matrix:
    if saved := saved_matrix(weight):
        codes = saved.codes()
        if kernels and native_format(codes) is not None:
            return NativeMatrix(kernels, codes)
        return _quantized(name, codes.all_values(), "int8", kernels)
    weight = weight.detach().T if transposed else weight.detach()
    if dtype in QUANTIZED:
        return _quantized(name, weight, dtype, kernels)
    assert kernels is not None
    return NativeMatrix(kernels, weight)


def _install(module: nn.Module, weight: PackedTensor) -> None:
    module._parameters["weight"] = weight  # type: ignore[assignment]


def detach_the_rest(model: nn.Module, floats: torch.dtype | None) -> None:
    """Copy every tensor that is not packed out of the checkpoint's mapped files.

    A mapped tensor would change when its file is overwritten, and raise SIGBUS if it is truncated.
    """
    for tensor in [*model.parameters(), *model.buffers()]:
        if not isinstance(tensor, PackedTensor | PackedStack):
            widen = floats == torch.float32 and tensor.is_floating_point()
            tensor.data = tensor.data.to(floats if widen else tensor.dtype, copy=True)


def _quantized(name: str, weight: Tensor, dtype: str, kernels: Kernels | None) -> Matrix:
    if dtype == "int4" and (kernels is None or weight.shape[1] % BLOCK):
        # NF4's blocks would cross rows, so its values are kept in int8 instead.
        weight, dtype = quantize.rounded_to_nf4(weight), "int8"
    if kernels is None:
        return TorchMatrix(weight)
    how = quantize.nf4(weight) if dtype == "int4" else quantize.int8(weight)
    if not how.ranges.isfinite().all():
        raise LoadError(f"The checkpoint's {name}.weight holds NaN or infinite values.")
    return NativeMatrix(kernels, weight, how)
