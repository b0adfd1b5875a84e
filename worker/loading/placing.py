"""Putting a model on its devices, quantised by bitsandbytes if the plan says so.

Each weight goes as it arrives from the checkpoint, so neither the host nor a GPU ever holds the
unquantised model. As on a CPU, a quantised weight replaces the parameter and not its module, which
serves code that multiplies by `.weight` itself.
"""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from worker.loading.introspection import CausalModel, expert_stacks, is_linear
from worker.loading.packing import use_packed_experts
from worker.loading.plan import QUANTIZED, LoadPlan
from worker.loading.watch import on_arrival
from worker.quantization.linear.bnb import Int8Matrix, Nf4Matrix
from worker.quantization.linear.codes import CodedMatrix, Codes
from worker.quantization.linear.matrix import Matrix
from worker.quantization.linear.tensor import PackedStack, PackedTensor, packed_tensors
from worker.quantization.saved import saved_matrix


def place_on_arrival(model: nn.Module, plan: LoadPlan) -> None:
    ties = getattr(model, "all_tied_weights_keys", {})
    for path, module in model.named_modules():
        keys = {key for key in module._parameters if f"{path}.{key}" not in (*ties, *ties.values())}
        on_arrival(module, keys, partial(_placed, plan, path, module))


def place_the_rest(model: CausalModel, plan: LoadPlan) -> None:
    """Buffers and tied weights."""
    done: dict[tuple[Tensor, torch.device], Tensor] = {}
    for path, module in model.named_modules():
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None and type(tensor) not in (PackedTensor, PackedStack):
                    if (place := (tensor, plan.device_of(f"{path}.{key}"))) not in done:
                        done[place] = _placed(plan, path, module, key, tensor)
                    table[key] = done[place]
    if len(set(plan.device_map.values())) > 1:
        _have_inputs_follow(model, plan)
    use_packed_experts(model)


def bytes_on_devices(model: nn.Module) -> Counter[torch.device]:
    sizes: Counter[torch.device] = Counter()
    for packed in packed_tensors(model):
        sizes[packed.device] += packed.matrix.nbytes
    for tensor in (*model.parameters(), *model.buffers()):
        if not isinstance(tensor, PackedTensor | PackedStack):
            sizes[tensor.device] += tensor.nbytes
    return sizes


def _placed(plan: LoadPlan, path: str, module: nn.Module, key: str, tensor: Tensor) -> Tensor:
    device, stacks = plan.device_of(f"{path}.{key}"), expert_stacks(module)

    def packed(weight: Tensor, transposed: bool) -> PackedTensor:
        if saved := saved_matrix(weight):
            return PackedTensor(_coded(saved.codes(), plan, device), weight.dtype, transposed)
        there = weight.to(device).T if transposed else weight.to(device)
        matrix = Nf4Matrix.of(there, plan.compute) if plan.dtype == "int4" else Int8Matrix.of(there)
        return PackedTensor(matrix, weight.dtype, transposed)

    if plan.dtype in QUANTIZED and key in stacks:
        return PackedStack([packed(tensor.detach()[i], stacks[key]) for i in range(len(tensor))])
    rounds = plan.dtype in QUANTIZED and not plan.prequantized and path != plan.lm_head
    if saved_matrix(tensor) or (rounds and key == "weight" and is_linear(module)):
        return packed(tensor.detach(), isinstance(module, Conv1D))
    if tensor.device == device:
        return tensor
    there = tensor.detach().to(device)
    return nn.Parameter(there, requires_grad=False) if isinstance(tensor, nn.Parameter) else there


def _coded(codes: Codes, plan: LoadPlan, device: torch.device) -> Matrix:
    if (state := codes.bitsandbytes) is None:
        return CodedMatrix(codes, device, plan.floats)
    data = codes.data.to(device, copy=True)
    if isinstance(state, Tensor):
        return Int8Matrix(data.view(torch.int8).view(codes.shape), state.to(device))
    state.to(device)
    return Nf4Matrix(data[:, None], state, plan.compute)


def _have_inputs_follow(model: nn.Module, plan: LoadPlan) -> None:
    """Not those of what holds the layers: it is given their caches, which must stay with them."""
    for path, module in model.named_modules():
        holds_layers = not path or any(name.startswith(f"{path}.") for name in plan.device_map)
        if not holds_layers and (path in plan.device_map or module._parameters):
            hook = partial(_move_inputs, plan.device_of(path))
            module.register_forward_pre_hook(hook, with_kwargs=True)


def _move_inputs(device: torch.device, _: nn.Module, *inputs: object) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)
