"""The weight loader gives each parameter the format and the device that the load plan says.

It asks the quantization policy for a parameter's format, and the backend's factory for a `Matrix`
in that format. A `PackedTensor` then replaces the parameter, and not its module, which also serves
code that multiplies by `.weight` itself.

Backends differ only in when a weight is converted. With bitsandbytes, each weight is converted as
it arrives from the checkpoint, so neither the host nor a GPU ever holds the unquantized model. The
CPU backends pack linear layers after loading, because until then those are only mapped from disk.
"""

import logging
import os
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import tqdm

from worker.kernels.library import Kernels
from worker.loading.hardware import trim_heap
from worker.loading.hooks import convert_on_arrival
from worker.loading.introspection import (
    CausalModel,
    expert_stacks,
    find_embedding,
    find_lm_head,
    is_linear,
    parameter_role,
    tied_weights,
)
from worker.loading.packed_weights import PackedWeightCache
from worker.loading.plan import LoadPlan
from worker.quantization.factory import (
    BitsandbytesMatrixFactory,
    MatrixFactory,
    NativeMatrixFactory,
    TorchCpuMatrixFactory,
)
from worker.quantization.linear.tensor import PackedStack, PackedTensor
from worker.quantization.policy import MatmulBackend, ParameterRole
from worker.quantization.saved import SavedStack, saved_matrix

log = logging.getLogger(__name__)


class WeightLoader:
    """A loader converts one model's weights, in two calls around transformers' own loading."""

    def __init__(
        self, plan: LoadPlan, kernels: Kernels | None, cache: PackedWeightCache | None = None
    ) -> None:
        self._cache = cache
        self._plan = plan
        self._policy = plan.policy
        self._factory = _matrix_factory(plan, kernels)
        self._converts_all_on_arrival = plan.policy.backend is MatmulBackend.BITSANDBYTES
        self._packs_weights = self._factory.packs(plan.weight_format)
        if self._converts_all_on_arrival:
            # Otherwise transformers' threads read ahead without limit, and may convert it all.
            os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")

    def prepare(self, model: CausalModel) -> None:
        """Hook the parameters that must be converted as soon as the checkpoint fills them."""
        lm_head = find_lm_head(model)
        ties = tied_weights(model)
        tied_names = {*ties, *ties.values()}
        for module_name, module in model.named_modules():
            if self._converts_all_on_arrival:
                # A tied weight must wait until transformers has tied it.
                keys = {k for k in module._parameters if f"{module_name}.{k}" not in tied_names}
            elif self._packs_weights:
                # Experts cannot wait, because transformers stacks them in memory as it loads.
                keys = set(expert_stacks(module))
            else:
                keys = set()
            if keys:
                convert = partial(self._convert, lm_head, module_name, module)
                convert_on_arrival(module, keys, convert)

    def finish(self, model: CausalModel) -> None:
        """Convert all that was not converted on arrival, and let go of the checkpoint's files."""
        if self._converts_all_on_arrival:
            self._convert_buffers_and_tied_weights(model)
        elif self._packs_weights:
            self._pack_linear_layers_and_embedding(model)
        if len(set(self._plan.device_map.values())) > 1:
            _move_inputs_between_devices(model, self._plan)
        if any(isinstance(parameter, PackedStack) for parameter in model.parameters()):
            model.set_experts_implementation("eager")  # The others read the whole stack at once.
        if self._plan.device_of("").type == "cpu":  # Any other device holds copies already.
            copy_out_of_mapped_files(model, widen_to_float32=self._policy.widens_to_float32)

    def _convert(
        self,
        lm_head: nn.Module | None,
        module_name: str,
        module: nn.Module,
        key: str,
        tensor: Tensor,
    ) -> Tensor:
        """Return one of a module's tensors in its planned format, on its planned device."""
        device = self._plan.device_of(f"{module_name}.{key}")
        role = parameter_role(module, key, lm_head)
        should_pack = self._factory.packs(self._policy.format_of(role))
        if role is ParameterRole.EXPERTS and (should_pack or isinstance(tensor, SavedStack)):
            transposed = expert_stacks(module)[key]
            experts = []
            for index in range(len(tensor)):
                expert = tensor.detach()[index]
                name = f"{module_name}.{key}.{index}"
                experts.append(self._pack(name, expert, role, device, transposed=transposed))
            trim_heap()  # The gaps that packing leaves would otherwise add up to gigabytes.
            return PackedStack(experts)
        if should_pack or saved_matrix(tensor) is not None:
            transposed = isinstance(module, Conv1D)
            name = module_name if key == "weight" else f"{module_name}.{key}"
            return self._pack(name, tensor, role, device, transposed=transposed)
        return _moved_to(device, tensor)

    def _pack(
        self,
        name: str,
        weight: Tensor,
        role: ParameterRole,
        device: torch.device,
        *,
        transposed: bool,
        dtype: torch.dtype | None = None,
    ) -> PackedTensor:
        """Pack one matrix. The model's code sees it as having `dtype`, or else the weight's own.

        No other matrix of the model may have the same `name`, which is its key in the disk cache.
        """
        create = partial(
            self._factory.create,
            name,
            weight,
            self._policy.format_of(role),
            transposed=transposed,
            device=device,
            is_lm_head=role is ParameterRole.LM_HEAD,
        )
        matrix = self._cache.get(name, create) if self._cache else create()
        if self._policy.widens_to_float32:
            dtype = torch.float32
        return PackedTensor(matrix, dtype or weight.dtype, transposed)

    def _convert_buffers_and_tied_weights(self, model: CausalModel) -> None:
        """Convert each remaining tensor once for each device, so that tied weights stay tied."""
        lm_head = find_lm_head(model)
        converted: dict[tuple[Tensor, torch.device], Tensor] = {}
        for module_name, module in model.named_modules():
            for tensors in (module._parameters, module._buffers):
                for key, tensor in tensors.items():
                    # The exact type counts, because a SavedTensor has not been converted yet.
                    if tensor is None or type(tensor) in (PackedTensor, PackedStack):
                        continue
                    use = (tensor, self._plan.device_of(f"{module_name}.{key}"))
                    if use not in converted:
                        converted[use] = self._convert(lm_head, module_name, module, key, tensor)
                    tensors[key] = converted[use]

    def _pack_linear_layers_and_embedding(self, model: CausalModel) -> None:
        """Pack the weights one at a time, so that each original is freed once it has been read."""
        if self._policy.prequantized:
            log.info("Packing the quantized weights")
        else:
            log.info("Packing the weights as %s", self._plan.weight_format.value)
        lm_head = find_lm_head(model)
        embedding = find_embedding(model)
        table = embedding.weight
        pack = partial(self._pack, device=self._plan.device_of(""), dtype=table.dtype)
        linear_layers = {name: layer for name, layer in model.named_modules() if is_linear(layer)}

        packed_table = None
        # The largest goes first, while there is most room for it to be in memory twice.
        by_size = sorted(linear_layers.items(), key=lambda item: -item[1].weight.numel())
        for name, layer in tqdm(by_size, desc="Packing weights"):
            role = parameter_role(layer, "weight", lm_head)
            packed = pack(name, layer.weight, role, transposed=isinstance(layer, Conv1D))
            if layer.weight is table:
                packed_table = PackedTensor(packed.matrix, packed.dtype, transposed=False)
            _replace_weight(layer, packed)
        for name, module in model.named_modules():
            role = parameter_role(module, "weight", lm_head)
            weight = module._parameters.get("weight")
            if weight is None or module is embedding:
                continue
            # A router or a small table is packed only if the checkpoint has it quantized.
            if role is ParameterRole.PER_LAYER_EMBEDDING or saved_matrix(weight) is not None:
                _replace_weight(module, pack(name, weight, role, transposed=False))

        # Torch looks rows up in a plain tensor, if that is what the checkpoint has.
        if self._policy.backend is MatmulBackend.NATIVE or saved_matrix(table) is not None:
            if packed_table is None:
                packed_table = pack("embedding", table, ParameterRole.OTHER, transposed=False)
            _replace_weight(embedding, packed_table)


def copy_out_of_mapped_files(model: nn.Module, *, widen_to_float32: bool) -> None:
    """Copy every tensor that is not packed out of the checkpoint's mapped files.

    A mapped tensor would change when its file is overwritten, and raise SIGBUS if it is truncated.
    """
    for tensor in [*model.parameters(), *model.buffers()]:
        if isinstance(tensor, PackedTensor | PackedStack):
            continue
        dtype = tensor.dtype
        if widen_to_float32 and tensor.is_floating_point():
            dtype = torch.float32
        tensor.data = tensor.data.to(dtype, copy=True)


def _matrix_factory(plan: LoadPlan, kernels: Kernels | None) -> MatrixFactory:
    if plan.policy.backend is MatmulBackend.BITSANDBYTES:
        return BitsandbytesMatrixFactory(
            float_dtype=plan.float_dtype, nf4_compute_dtype=plan.nf4_compute_dtype
        )
    if kernels is None:
        return TorchCpuMatrixFactory()
    return NativeMatrixFactory(kernels)


def _replace_weight(module: nn.Module, weight: PackedTensor) -> None:
    """Bypass `setattr`, which accepts only an `nn.Parameter`."""
    module._parameters["weight"] = weight  # type: ignore[assignment]


def _moved_to(device: torch.device, tensor: Tensor) -> Tensor:
    if tensor.device == device:
        return tensor
    moved = tensor.detach().to(device)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(moved, requires_grad=False)
    return moved


def _move_inputs_between_devices(model: nn.Module, plan: LoadPlan) -> None:
    """Hook each layer, and each module with parameters, to move its inputs to its own device.

    A module that contains the layers gets no hook. It receives their caches, which must stay put.
    """
    for name, module in model.named_modules():
        contains_layers = not name or any(key.startswith(f"{name}.") for key in plan.device_map)
        if not contains_layers and (name in plan.device_map or module._parameters):
            hook = partial(_move_inputs, plan.device_of(name))
            module.register_forward_pre_hook(hook, with_kwargs=True)


def _move_inputs(
    device: torch.device, _module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    return args, kwargs
