"""This module serves several LoRA adapters on one base model, unmerged.

Each row of a batch gets its own adapter, or none. As in PEFT, every module that an adapter targets
has its `forward` replaced. The replacement is a `LoRALayer`, which asks the `LoRAManager` which
adapters the current rows have.
"""

import contextlib
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.errors import LoadError
from worker.kernels.library import Kernels
from worker.kernels.transfer import upload_ints
from worker.loading.introspection import find_embedding, find_lm_head, is_linear
from worker.loading.model import LoadedModel
from worker.lora.low_rank import StackedLoRA, pad_columns
from worker.lora.weights import LoRAWeights
from worker.quantization.factory import NativeMatrixFactory
from worker.quantization.linear.tensor import PackedTensor
from worker.quantization.policy import ParameterRole

# This adapter id stands for the base model. Real adapters are numbered from 1.
BASE_ADAPTER_ID = 0

# This matches each index in a module's path. An expert has two: "layers.3.mlp.experts.7.up_proj".
_INDEX_IN_PATH = re.compile(r"\.\d+(?=\.|$)")


@dataclass
class LoRAMapping:
    """A mapping says which adapter each row of the current batch has."""

    active_ids: frozenset[int]  # These are all the adapters that a row may have.
    row_ids: list[int]
    row_ids_by_device: dict[torch.device, Tensor] = field(default_factory=dict)

    def row_ids_on(self, device: torch.device) -> Tensor:
        """Return the rows' adapter ids as a tensor, which is sent to each device only once."""
        tensors = self.row_ids_by_device
        if device not in tensors:
            on_another_device = next(iter(tensors.values()), None)
            if on_another_device is None:
                tensors[device] = upload_ints(self.row_ids, device)
            else:
                tensors[device] = on_another_device.to(device)
        return tensors[device]


class LoRAManager:
    """The manager installs the adapters on a model, and holds the current batch's mapping."""

    def __init__(
        self,
        loaded: LoadedModel,
        weights_by_name: dict[str, dict[str, LoRAWeights]],
        with_base: bool,
    ) -> None:
        """Install adapters, whose weights are given by adapter name and then by module path.

        `with_base` says whether requests may also ask for the base model with no adapter.
        """
        self.names: dict[int, str] = {}
        # These are the adapter ids that a request may ask for.
        self.served_ids = frozenset([BASE_ADAPTER_ID] if with_base else [])
        self.mapping = LoRAMapping(active_ids=frozenset([BASE_ADAPTER_ID]), row_ids=[])
        # An id is never used twice, because it is part of the prefix cache's keys.
        self.last_id = BASE_ADAPTER_ID
        self.layers_by_path: dict[str, LoRALayer] = {}
        # The rows of these adapters cannot share a batch with rows of any other.
        self.unbatchable_ids: set[int] = set()

        self._loaded = loaded
        self._embedding = find_embedding(loaded.model)
        self._lm_head = find_lm_head(loaded.model)
        self._weights_by_id: dict[int, dict[str, LoRAWeights]] = {}
        # If only one adapter is served, its norms and biases can overwrite the base model's.
        self._may_overwrite_base = len(weights_by_name) == 1 and not with_base
        # Each adapter id maps to the size of its vocabulary, since an adapter may add tokens.
        self.vocab_sizes = {BASE_ADAPTER_ID: len(self._embedding.weight)}
        for name, weights in weights_by_name.items():
            self._register(name, weights)
        self._install_layers()

    def add(self, name: str, weights: dict[str, LoRAWeights]) -> int:
        """Install one more adapter, and return its id. If that fails, nothing has changed."""
        try:
            self._register(name, weights)
            self._install_layers()
        except Exception:
            self.remove(self.last_id)
            raise
        return self.last_id

    def remove(self, adapter_id: int) -> None:
        for table in (self.names, self.vocab_sizes, self._weights_by_id):
            table.pop(adapter_id, None)
        self.served_ids -= {adapter_id}
        self._install_layers()

    def representative_ids(self) -> list[int]:
        """Return one adapter id for each distinct set of target modules.

        Adapters that target the same modules run the same code, so checking one checks them all.
        """
        adapter_by_targets = {}
        for adapter_id in self.names:
            adapter_by_targets[self.targets_of(adapter_id)] = adapter_id
        return list(adapter_by_targets.values())

    def targets_of(self, adapter_id: int) -> frozenset[str]:
        """Return the paths of the modules that an adapter changes."""
        return frozenset(self._weights_by_id[adapter_id])

    def activate(self, row_ids: list[int]) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the rows of a batch have these adapter ids.

        A list of one id applies to all rows.
        """
        return self._use_mapping(LoRAMapping(active_ids=frozenset(row_ids), row_ids=row_ids))

    def activate_from_tensors(
        self, row_ids_by_device: dict[torch.device, Tensor]
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the rows have the adapter ids that lie on each device.

        The operations that run do not depend on the ids, so a CUDA graph can replay them.
        """
        mapping = LoRAMapping(self.served_ids, row_ids=[], row_ids_by_device=row_ids_by_device)
        return self._use_mapping(mapping)

    @contextlib.contextmanager
    def _use_mapping(self, mapping: LoRAMapping) -> Iterator[None]:
        previous = self.mapping
        self.mapping = mapping
        try:
            yield
        finally:
            self.mapping = previous

    def _register(self, name: str, weights_by_path: dict[str, LoRAWeights]) -> None:
        """Give an adapter its id, and convert its weights for the model."""
        self.last_id += 1
        adapter_id = self.last_id
        self.names[adapter_id] = name
        self.served_ids |= {adapter_id}
        self.vocab_sizes[adapter_id] = self.vocab_sizes[BASE_ADAPTER_ID]
        self._weights_by_id[adapter_id] = {}
        for path, weights in weights_by_path.items():
            module = self._loaded.model.get_submodule(path)
            self._prepare_saved_tensors(self._loaded, adapter_id, path, module, weights)
            if weights.saved_tensors or weights.lora_a is not None:
                self._weights_by_id[adapter_id][path] = weights

    def _install_layers(self) -> None:
        """Give a new `LoRALayer` to each module that any adapter changes."""
        for layer in self.layers_by_path.values():
            vars(layer.module).pop("forward", None)
        self.layers_by_path = {}
        for path, module in self._loaded.model.named_modules():
            weights_by_adapter = {}
            for adapter_id, weights_by_path in self._weights_by_id.items():
                if path in weights_by_path:
                    weights_by_adapter[adapter_id] = weights_by_path[path]
            if weights_by_adapter:
                # The C backend applies LoRA inside the decoder layers itself. It calls a
                # `LoRALayer` only for the embedding and the lm_head.
                kernels = self._loaded.kernels if self._depends_on_vocabulary(module) else None
                layer = LoRALayer(self, path, module, weights_by_adapter, kernels)
                self.layers_by_path[path] = layer
        self._check_added_tokens()

        self.unbatchable_ids = set()
        for layer in self.layers_by_path.values():
            layer.module.forward = layer
            if not layer.supports_mixed_batches:
                self.unbatchable_ids.update(layer.weights_by_adapter)

    def _depends_on_vocabulary(self, module: nn.Module) -> bool:
        return module is self._embedding or module is self._lm_head

    def _prepare_saved_tensors(
        self,
        loaded: LoadedModel,
        adapter_id: int,
        path: str,
        module: nn.Module,
        weights: LoRAWeights,
    ) -> None:
        """Check the whole tensors that an adapter saved for a module, and convert them in place."""
        if module is self._embedding and "weight" in weights.saved_tensors:
            self.vocab_sizes[adapter_id] = len(weights.saved_tensors["weight"])
        elif module is not self._lm_head:
            self._check_saved_shapes(adapter_id, path, module, weights)

        may_overwrite_base = self._may_overwrite_base and not self._depends_on_vocabulary(module)
        remaining = {}
        for key, values in weights.saved_tensors.items():
            tensor = _convert_like_base(loaded, module, key, values)
            if may_overwrite_base and tensor.dim() == 1:
                getattr(module, key).data = tensor
            else:
                remaining[key] = tensor
        weights.saved_tensors = remaining

    def _check_saved_shapes(
        self, adapter_id: int, path: str, module: nn.Module, weights: LoRAWeights
    ) -> None:
        for key, tensor in weights.saved_tensors.items():
            base_shape = getattr(module, key).shape
            if tensor.shape != base_shape:
                raise LoadError(
                    f"The adapter {self.names[adapter_id]} is for another model: its {path}.{key} "
                    f"is {list(tensor.shape)}, not {list(base_shape)}."
                )

    def _check_added_tokens(self) -> None:
        """Refuse an adapter that adds tokens to only one of the embedding and the lm_head."""
        layers = self.layers_by_path.values()
        head_layer = next((layer for layer in layers if layer.module is self._lm_head), None)
        base_vocab_size = self.vocab_sizes[BASE_ADAPTER_ID]
        for adapter_id, name in self.names.items():
            vocab_size = self.vocab_sizes[adapter_id]
            num_logits = base_vocab_size
            if head_layer and adapter_id in head_layer.weights_by_adapter:
                saved_weight = head_layer.weights_by_adapter[adapter_id].saved_tensors.get("weight")
                if saved_weight is not None:
                    num_logits = len(saved_weight)
            if vocab_size not in (num_logits, base_vocab_size):
                raise LoadError(f"The adapter {name} adds tokens, but has no head for them.")
            if head_layer and num_logits > max(vocab_size, head_layer.num_base_weight_rows):
                raise LoadError(f"The adapter {name} adds tokens, but has no embedding for them.")


class LoRALayer:
    """A LoRA layer replaces the `forward` of one module, and serves every adapter of it."""

    def __init__(
        self,
        manager: LoRAManager,
        path: str,
        module: nn.Module,
        weights_by_adapter: dict[int, LoRAWeights],
        kernels: Kernels | None,
    ) -> None:
        """Wrap a module. With `kernels`, the low-rank matmuls are batch-invariant."""
        self.module = module
        self.weights_by_adapter = weights_by_adapter
        self.supports_mixed_batches = _supports_mixed_batches(path, module)
        self._manager = manager
        self._is_embedding = isinstance(module, nn.Embedding)
        first_parameter = next(module.parameters(recurse=False), None)
        self.num_base_weight_rows = 0 if first_parameter is None else len(first_parameter)

        # A variant is a copy of the module with the whole tensors that one adapter saved for it,
        # as with PEFT's `modules_to_save`. Adapters that saved none use the base model's variant.
        self._variants = {BASE_ADAPTER_ID: _copy_with_tensors(module, {})}
        low_rank_weights = {}
        for adapter_id, weights in weights_by_adapter.items():
            if weights.saved_tensors:
                self._variants[adapter_id] = _copy_with_tensors(module, weights.saved_tensors)
            if weights.lora_a is not None and weights.lora_b is not None:
                low_rank_weights[adapter_id] = weights

        # Adapters that add tokens make the variants of an embedding or lm_head differ in size.
        self._max_weight_rows = 0
        if isinstance(module, nn.Embedding | nn.Linear):
            self._max_weight_rows = max(map(_num_weight_rows, self._variants.values()))

        self._lora: StackedLoRA | None = None
        if low_rank_weights:
            self._lora = StackedLoRA(
                module,
                low_rank_weights,
                num_adapters=manager.last_id,
                num_weight_rows=self._max_weight_rows,
                kernels=kernels,
            )

    def __call__(self, inputs: Tensor, *args: object, **kwargs: object) -> Tensor:
        """Return the module's output, with each row computed under its own adapter."""
        mapping = self._manager.mapping
        first_variant, *other_variants = self._active_variant_ids(mapping)
        lora = self._lora
        if lora and mapping.active_ids.isdisjoint(lora.adapter_ids):
            lora = None

        outputs = self._run_variant(first_variant, inputs, args, kwargs)
        if not other_variants and not lora:
            return outputs

        adapter_ids: Tensor | int
        if len(mapping.active_ids) == 1:
            [adapter_ids] = mapping.active_ids
            rows = outputs.reshape(1, -1, outputs.shape[-1])
        else:
            adapter_ids = mapping.row_ids_on(inputs.device)
            rows = outputs.reshape(len(adapter_ids), -1, outputs.shape[-1])
            # Every variant computes the whole batch, and each row keeps the result of its own.
            for variant_id in other_variants:
                uses_variant = adapter_ids[:, None, None] == variant_id
                variant_outputs = self._run_variant(variant_id, inputs, args, kwargs)
                rows = torch.where(uses_variant, variant_outputs.view_as(rows), rows)
        if lora:
            rows = lora.apply(inputs, rows, adapter_ids)
        return rows.to(outputs.dtype).view(outputs.shape)

    def _active_variant_ids(self, mapping: LoRAMapping) -> list[int]:
        """Return the ids of the variants that the batch needs, with the base model's first."""
        variant_ids = set()
        for adapter_id in mapping.active_ids:
            variant_ids.add(adapter_id if adapter_id in self._variants else BASE_ADAPTER_ID)
        return sorted(variant_ids)

    def _run_variant(
        self, variant_id: int, inputs: Tensor, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Tensor:
        variant = self._variants[variant_id]
        if self._is_embedding:
            # Another row's adapter may have tokens that this variant lacks.
            inputs = inputs.clamp(max=_num_weight_rows(variant) - 1)
        outputs: Tensor = variant.forward(inputs, *args, **kwargs)
        if self._is_embedding or not self._max_weight_rows:
            return outputs
        # The tokens that only other adapters have get logits of minus infinity.
        return pad_columns(outputs, self._max_weight_rows, fill=-torch.inf)


def _supports_mixed_batches(path: str, module: nn.Module) -> bool:
    """Return True if the rows of a module's output are known to be the rows of the batch."""
    # An expert gets only some of the rows, and is not told which.
    is_expert = len(_INDEX_IN_PATH.findall(path)) >= 2
    if is_expert:
        return False
    if isinstance(module, nn.Embedding) or is_linear(module):
        return True
    # A module that has only vectors, such as a norm, works row by row.
    return all(parameter.dim() == 1 for parameter in module.parameters(recurse=False))


def _num_weight_rows(module: nn.Module) -> int:
    weight = module.weight
    assert isinstance(weight, Tensor)
    return len(weight)


def _copy_with_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """Return a shallow copy of a module, in which these tensors replace those of the same names."""
    variant = copy.copy(module)
    variant._parameters = dict(module._parameters)
    variant._buffers = dict(module._buffers)
    for key, tensor in tensors.items():
        if key in variant._parameters:
            variant._parameters[key] = tensor  # type: ignore[assignment]
        else:
            variant._buffers[key] = tensor
    return variant


def _convert_like_base(loaded: LoadedModel, module: nn.Module, key: str, values: Tensor) -> Tensor:
    """Return an adapter's saved tensor with the device, dtype and packing of the base model's."""
    base_tensor = getattr(module, key)
    if not isinstance(base_tensor, PackedTensor) or not loaded.kernels:
        return values.to(base_tensor.device, base_tensor.dtype)
    transposed = isinstance(module, Conv1D)
    role = ParameterRole.ADAPTER_LINEAR if is_linear(module) else ParameterRole.OTHER
    matrix = NativeMatrixFactory(loaded.kernels).create(
        key,
        values.to(loaded.plan.float_dtype),
        loaded.plan.policy.format_of(role),
        transposed=transposed,
    )
    return PackedTensor(matrix, base_tensor.dtype, transposed)
