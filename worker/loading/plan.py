"""This module plans a model's weight format and the device of each layer, before any weight loads.

It works on the skeleton, which is the model built on torch's meta device.
"""

import logging
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from worker.errors import LoadError
from worker.loading.hardware import Hardware
from worker.loading.introspection import (
    CausalModel,
    config_value,
    declared_context,
    find_layers,
    find_lm_head,
    is_linear,
    layer_configs,
    parameter_role,
    tied_weights,
)
from worker.options import format_size
from worker.quantization.policy import (
    MatmulBackend,
    ParameterRole,
    QuantizationPolicy,
    WeightFormat,
)
from worker.quantization.scheme import Scheme

log = logging.getLogger(__name__)

# Weights and KV cache may take this share of a budget. The rest is for a step's activations,
# unless those are measured.
USABLE_BUDGET_SHARE = 0.9
# `--dtype auto` takes a format only if the KV cache of so many tokens fits beside the weights.
_MIN_CACHE_TOKENS = 4096
# `--dtype auto` tries these formats in order, if the checkpoint's own float type does not fit.
_FALLBACK_FORMATS = {"cpu": [WeightFormat.INT8, WeightFormat.INT4], "cuda": [WeightFormat.INT4]}


@dataclass(frozen=True)
class LoadPlan:
    """A load plan says which formats and types a model has, and what each device holds."""

    policy: QuantizationPolicy
    nf4_compute_dtype: torch.dtype  # The NF4 matmuls of bitsandbytes compute in this type.
    weight_bytes_per_device: tuple[int, ...]  # The weights take so many bytes on each device.
    # Each device has this share of the layers, and so of the KV cache.
    layer_shares: tuple[float, ...]
    device_map: dict[str, str]  # It maps module names to devices. The name "" is the default.
    has_int8_kv_cache: bool = False

    @property
    def weight_format(self) -> WeightFormat:
        """Return the format of most weight matrices, which is what `--dtype` chooses."""
        return self.policy.weight_format

    @property
    def float_dtype(self) -> torch.dtype:
        """Return the type in which the checkpoint's float tensors are loaded."""
        return self.policy.float_format.torch_dtype

    @property
    def activation_dtype(self) -> torch.dtype:
        """Return the type of the hidden states in the model's own forward."""
        return torch.float32 if self.policy.widens_to_float32 else self.float_dtype

    @property
    def kv_cache_dtype(self) -> torch.dtype:
        """Return the type of the keys and values in the fused runner's paged KV cache."""
        if self.has_int8_kv_cache:
            return torch.int8
        if self.policy.backend is not MatmulBackend.NATIVE:
            return self.activation_dtype
        if self.weight_format is WeightFormat.FLOAT32:
            return torch.float32
        return torch.float16

    @property
    def weight_bytes(self) -> int:
        return sum(self.weight_bytes_per_device)

    def device_of(self, name: str) -> torch.device:
        """Return the device of the module or tensor with this dotted name."""
        while name and name not in self.device_map:
            name, _, _ = name.rpartition(".")
        return torch.device(self.device_map[name])


def make_plan(
    skeleton: CausalModel,
    hardware: Hardware,
    backend: MatmulBackend,
    *,
    requested: str,
    stored_floats: WeightFormat,
    scheme: Scheme | None = None,
    saved_sizes: dict[str, int] | None = None,
    saved_names: Collection[str] = (),
) -> LoadPlan:
    """Choose the weight format and the devices, or raise LoadError if the model does not fit.

    `requested` is the value of `--dtype`. `stored_floats` is the format of the checkpoint's float
    tensors. `saved_sizes` has the bytes of its quantized matrices, if those have been found yet,
    and `saved_names` has the names of all its tensors.
    """
    saved_format = scheme.weight_format if scheme else None
    policies = []
    for weight_format in _candidate_formats(hardware, requested, stored_floats, saved_format):
        float_format = _float_format_beside(weight_format, hardware, stored_floats)
        policies.append(
            QuantizationPolicy(
                weight_format,
                float_format,
                backend,
                prequantized=scheme is not None,
                keeps_floats=scheme is not None and scheme.keeps_floats,
            )
        )
    policy, sizes = _first_that_fits(policies, skeleton, hardware)
    for module_name, module in skeleton.named_modules():
        name = f"{module_name}.weight"
        if saved_sizes and name in saved_names and is_linear(module) and sizes[name]:
            # Unless it has a saved size too, the quantizer has skipped this layer.
            sizes[name] = policy.bytes_from_floats(ParameterRole.LINEAR, module.weight.numel())
    for name, size in (saved_sizes or {}).items():
        if name in sizes:  # transformers renames some weights, and those keep their estimates.
            sizes[name] = size
    _require_total_fits(sum(sizes.values()), policy, hardware)
    if requested == "auto" and scheme is None:
        _log_choice(policy.weight_format, policies[0].weight_format, hardware)

    plan = _place_layers(skeleton, policy, sizes, hardware)
    _require_fits_on_each_device(plan, hardware)
    return plan


def _half_precision(hardware: Hardware) -> WeightFormat:
    return WeightFormat.BFLOAT16 if hardware.has_bfloat16 else WeightFormat.FLOAT16


def _candidate_formats(
    hardware: Hardware,
    requested: str,
    stored_floats: WeightFormat,
    saved_format: WeightFormat | None,
) -> list[WeightFormat]:
    """Return the weight formats that may be used, with the most precise one first."""
    if saved_format is not None:
        if requested not in ("auto", saved_format.value):
            log.warning(
                "The checkpoint is already %s, so --dtype %s does not apply",
                saved_format.value,
                requested,
            )
        return [saved_format]
    if requested != "auto":
        return [WeightFormat(requested)]
    preferred = stored_floats
    if preferred is WeightFormat.BFLOAT16:
        preferred = _half_precision(hardware)
    return [preferred, *_FALLBACK_FORMATS.get(hardware.kind, [])]


def _float_format_beside(
    weight_format: WeightFormat, hardware: Hardware, stored_floats: WeightFormat
) -> WeightFormat:
    """Return the format for the parameters that are not quantized."""
    if not weight_format.is_quantized:
        return weight_format
    # Code written for float16 may count positions in its own type, which bfloat16 cannot do.
    if hardware.kind == "cpu" or stored_floats is WeightFormat.FLOAT16:
        return stored_floats
    return _half_precision(hardware)


def _first_that_fits(
    policies: list[QuantizationPolicy], skeleton: CausalModel, hardware: Hardware
) -> tuple[QuantizationPolicy, dict[str, int]]:
    """Return the first policy that leaves room for a KV cache, or else the last, with its sizes."""
    config = skeleton.config.get_text_config()
    context = min(_MIN_CACHE_TOKENS, declared_context(config) or _MIN_CACHE_TOKENS)
    cache_bytes = context * statistics.mean(
        map(_estimate_kv_bytes_per_token, layer_configs(config))
    )
    for policy in policies:
        sizes = _parameter_sizes(skeleton, policy)
        if sum(sizes.values()) + cache_bytes <= sum(hardware.budgets) * USABLE_BUDGET_SHARE:
            break
    return policy, sizes


def _parameter_sizes(skeleton: CausalModel, policy: QuantizationPolicy) -> dict[str, int]:
    """Return the bytes that each parameter takes once it is loaded, by the parameter's name."""
    lm_head = find_lm_head(skeleton)
    ties = tied_weights(skeleton)
    sizes = {}
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        module_name, _, key = name.rpartition(".")
        role = parameter_role(skeleton.get_submodule(module_name), key, lm_head)
        if key == "weight" and role is not ParameterRole.EXPERTS and name in ties.values():
            role = ParameterRole.LM_HEAD  # A tied embedding is held in the LM head's format.
        sizes[name] = policy.planned_bytes(role, parameter.numel(), is_tied_copy=name in ties)
    return sizes


def _estimate_kv_bytes_per_token(config: object) -> int:
    """Estimate the KV cache well enough to choose a format. The runners measure the real size."""
    num_heads = config_value(config, "num_attention_heads", "n_head", "n_heads", default=0)
    hidden_size = config_value(config, "hidden_size", "n_embd", "d_model", default=0)
    num_layers = config_value(
        config, "num_hidden_layers", "num_layers", "n_layer", "n_layers", default=0
    )
    num_kv_heads = config_value(
        config, "num_key_value_heads", "multi_query_group_num", default=num_heads
    )
    sizes = (num_heads, hidden_size, num_layers, num_kv_heads)
    if not all(isinstance(size, int) for size in sizes) or num_heads == 0:
        return 0
    bytes_per_channel = 4  # A key and a value take 16 bits each.
    return int(bytes_per_channel * num_layers * hidden_size * num_kv_heads / num_heads)


def _require_total_fits(weight_bytes: int, policy: QuantizationPolicy, hardware: Hardware) -> None:
    budget = sum(hardware.budgets)
    if weight_bytes < budget * USABLE_BUDGET_SHARE:
        return
    can_shrink = policy.weight_format is not WeightFormat.INT4 and not policy.prequantized
    hint = "; try --dtype int4" if can_shrink else ""
    raise LoadError(
        f"The model does not fit: its weights take {format_size(weight_bytes)} in "
        f"{policy.weight_format.value}, and the budget on {hardware.name} is "
        f"{format_size(budget)} (see --max-memory){hint}."
    )


def _require_fits_on_each_device(plan: LoadPlan, hardware: Hardware) -> None:
    for device, size, budget in zip(
        hardware.devices, plan.weight_bytes_per_device, hardware.budgets, strict=True
    ):
        if size >= budget * USABLE_BUDGET_SHARE:
            raise LoadError(
                f"The model does not fit: {device} must hold {format_size(size)} of its weights, "
                f"and the budget there is {format_size(budget)} (see --max-memory)."
            )


def _log_choice(chosen: WeightFormat, preferred: WeightFormat, hardware: Hardware) -> None:
    budget = format_size(sum(hardware.budgets))
    if chosen is preferred:
        log.info("Using %s, which fits in %s with a KV cache", chosen.value, budget)
    else:
        log.info(
            "Using %s, as %s with a KV cache exceeds %s", chosen.value, preferred.value, budget
        )


def _place_layers(
    skeleton: nn.Module, policy: QuantizationPolicy, sizes: dict[str, int], hardware: Hardware
) -> LoadPlan:
    """Return a plan that splits the layers over the devices, in order, as a pipeline.

    Everything outside the layers goes to the first device. A layer brings its part of the KV cache
    along, so each device gets layers in proportion to the room that it has left.
    """
    layers_name, layers = find_layers(skeleton)
    layer_names = [f"{layers_name}.{index}" for index in range(len(layers))]
    layer_bytes = [_bytes_in_module(name, sizes) for name in layer_names]
    num_devices = len(hardware.devices)
    device_bytes = [0] * num_devices
    device_bytes[0] = sum(sizes.values()) - sum(layer_bytes)
    rooms = []
    for budget, used in zip(hardware.budgets, device_bytes, strict=True):
        rooms.append(max(0, budget * USABLE_BUDGET_SHARE - used))

    device_map = {"": str(hardware.devices[0])}
    layer_counts = [0] * num_devices
    for layer, device in enumerate(_split_in_proportion(len(layers), rooms)):
        if num_devices > 1:
            device_map[layer_names[layer]] = str(hardware.devices[device])
        device_bytes[device] += layer_bytes[layer]
        layer_counts[device] += 1
    if not layer_names:  # No list of layers was found, so the first device has the whole cache.
        layer_counts[0] = 1

    return LoadPlan(
        policy=policy,
        nf4_compute_dtype=_half_precision(hardware).torch_dtype,
        weight_bytes_per_device=tuple(device_bytes),
        layer_shares=tuple(count / sum(layer_counts) for count in layer_counts),
        device_map=device_map,
    )


def _bytes_in_module(module_name: str, sizes: dict[str, int]) -> int:
    return sum(size for name, size in sizes.items() if name.startswith(f"{module_name}."))


def _split_in_proportion(num_layers: int, rooms: Sequence[float]) -> list[int]:
    """Return the index of each layer's device, which is the one where the layer's middle falls."""
    devices = []
    device = 0
    for layer in range(num_layers):
        while (layer + 0.5) * sum(rooms) > num_layers * sum(rooms[: device + 1]):
            device += 1
        devices.append(device)
    return devices
