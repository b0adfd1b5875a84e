"""Moving a model's weights into the CPU kernels' formats, one layer at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import tqdm

from worker.errors import LoadError
from worker.kernels import quantize
from worker.kernels.library import Kernels
from worker.kernels.matrix import Matrix, NativeMatrix, TorchMatrix
from worker.kernels.quantize import BLOCK, Quantization
from worker.kernels.tensor import PackedTensor
from worker.loading.anatomy import find_embedding, find_head, is_linear
from worker.loading.plan import QUANTIZED


def pack_model(model: Any, dtype: str, kernels: Kernels | None) -> None:
    """Replace each linear weight. The originals are mapped from disk, and go as they are read."""
    head, embedding = find_head(model), find_embedding(model)
    linears = [(name, module) for name, module in model.named_modules() if is_linear(module)]
    floats = _activation_type(model, dtype, [embedding, *(module for _, module in linears)])
    table, tied = embedding.weight, None
    for name, module in tqdm(linears, desc="Packing weights"):
        transposed = isinstance(module, Conv1D)
        weight = module.weight.detach().T if transposed else module.weight.detach()
        if _is_bitsandbytes(module):
            matrix = _from_bitsandbytes(module, kernels)
            module.__class__ = nn.Linear
        elif dtype in QUANTIZED:
            matrix = _quantized(name, weight, "int8" if module is head else dtype, kernels)
        else:
            assert kernels is not None
            matrix = NativeMatrix(kernels, weight)
        tied = matrix if module.weight is table else tied
        _install(module, PackedTensor(matrix, floats, transposed))
    if kernels:
        _install(embedding, PackedTensor(tied or NativeMatrix(kernels, table), floats, False))
    _detach_the_rest(model, floats if dtype in QUANTIZED else None)


def _activation_type(model: Any, dtype: str, packed: list[Any]) -> torch.dtype:
    """Quantised weights meet float32, unless much of the model (its experts, say) would double."""
    own: torch.dtype = packed[0].weight.dtype
    weights = {id(module.weight) for module in packed}
    rest = sum(p.numel() for p in model.parameters() if id(p) not in weights)
    return torch.float32 if dtype in QUANTIZED and rest < 1e9 else own


def _install(module: nn.Module, weight: PackedTensor) -> None:
    module._parameters["weight"] = weight  # type: ignore[assignment]


def _detach_the_rest(model: Any, floats: torch.dtype | None) -> None:
    """Copy small tensors out of the checkpoint's mapping, so that the mapping can go."""
    for tensor in [*model.parameters(), *model.buffers()]:
        if not isinstance(tensor, PackedTensor):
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


def _is_bitsandbytes(module: nn.Module) -> bool:
    return type(module).__module__.startswith("bitsandbytes")


def _from_bitsandbytes(module: Any, kernels: Kernels | None) -> Matrix:
    """Keep the codes and scales of a layer that was saved quantised."""
    functional = quantize.bitsandbytes_functions()
    shape = (module.out_features, module.in_features)
    blocks = -(-shape[1] // BLOCK)
    state = getattr(module.weight, "quant_state", None)
    how: Quantization | None = None
    if state is None:
        scales = module.weight.SCB if module.weight.SCB is not None else module.state.SCB
        values = module.weight.data.float() * (scales[:, None] / 127)
        scales = scales[:, None].expand(-1, blocks)
        how = Quantization(scales, scales)
    else:
        state.dtype = torch.float32
        values = functional.dequantize_4bit(module.weight.data, state).reshape(shape)
        if shape[1] % BLOCK == 0 and state.blocksize >= BLOCK:
            scales = state.absmax
            if state.nested:
                scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
            scales = scales.repeat_interleave(state.blocksize // BLOCK)[: shape[0] * blocks]
            scales = scales.view(-1, blocks)
            how = Quantization(scales, scales, state.code.float().sort().values)
    if kernels is None:
        return TorchMatrix(values)
    return NativeMatrix(kernels, values, how or quantize.int8(values))
