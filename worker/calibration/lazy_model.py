"""A `LazyModel` runs a model's own code, and reads each matrix from disk when it is needed.

So only one matrix is ever held in float32, and nothing depends on how a layer is called.
"""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.loading.classes import ModelClasses
from worker.loading.introspection import (
    CausalModel,
    find_embedding,
    find_layers,
    find_lm_head,
    is_linear,
)
from worker.loading.model import build_model, build_skeleton, read_model_weights
from worker.loading.weight_loader import copy_out_of_mapped_files
from worker.loading.weights import stored_float_type
from worker.quantization.linear.tensor import PackedTensor
from worker.quantization.scales import slabs

Passages = list[list[int]]  # Each passage is a list of token ids, and all are equally long.


class MappedMatrix:
    """This is a `Matrix` over a memory-mapped weight of shape [out_features, in_features]."""

    device = torch.device("cpu")

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.shape = (weight.shape[0], weight.shape[1])
        self.nbytes = 0
        # If set, this is given the inputs of each matmul, and returns the weight to multiply by.
        self.weight_override: Callable[[Tensor], Tensor] | None = None

    def multiply(self, x: Tensor) -> Tensor:
        if self.weight_override:
            return x.float() @ self.weight_override(x).T
        output = torch.empty(*x.shape[:-1], self.shape[0])
        for first_row, slab in slabs(self.weight):
            output[..., first_row : first_row + len(slab)] = x.float() @ slab.T
        return output

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float()

    def assign(self, weight: Tensor) -> None:
        raise NotImplementedError("its code changes its own weights")


class _StopForwardError(Exception):
    """This ends a forward pass early."""


class LazyModel:
    """This is a model whose linear layers and embedding are `MappedMatrix` objects."""

    def __init__(self, classes: ModelClasses) -> None:
        weights = read_model_weights(classes, build_skeleton(classes))
        self.stored_dtype: torch.dtype = getattr(torch, stored_float_type(weights) or "float32")
        self.model: CausalModel = build_model(classes, self.stored_dtype, weights, lambda _: None)
        self.original_tensors = self.model.state_dict()
        # These are the matrices that transformers would quantize, by the names of their modules.
        self.quantizable: dict[str, MappedMatrix] = {}
        self.skipped_modules: list[str] = []  # These are the other linear layers.

        lm_head = find_lm_head(self.model)
        embedding = find_embedding(self.model)
        for name, module in self.model.named_modules():
            if not is_linear(module) and module is not embedding:
                continue
            matrix = _map_weight(module)
            is_standard_linear = type(module) is nn.Linear or isinstance(module, Conv1D)
            if is_standard_linear and module is not lm_head and not self._is_kept_in_fp32(name):
                self.quantizable[name] = matrix
            elif module is not embedding:
                self.skipped_modules.append(name)
        copy_out_of_mapped_files(self.model, widen_to_float32=True)

    @torch.inference_mode()
    def logits(self, passages: Passages) -> Tensor:
        input_ids = torch.tensor(passages)
        logits: Tensor = self.model(input_ids=input_ids, use_cache=False, return_dict=True).logits
        return logits

    def run_layers(self, passages: Passages) -> None:
        """Run the decoder layers without `lm_head`, whose logits would take gigabytes."""

        def stop_forward(*_: object) -> None:
            raise _StopForwardError

        _, layers = find_layers(self.model)
        with layers[-1].register_forward_hook(stop_forward), suppress(_StopForwardError):
            self.logits(passages)

    def _is_kept_in_fp32(self, module_name: str) -> bool:
        kept_names = getattr(self.model, "_keep_in_fp32_modules", None) or ()
        return any(kept_name in module_name for kept_name in kept_names)


def _map_weight(module: nn.Module) -> MappedMatrix:
    """Replace a module's weight with one that is backed by a `MappedMatrix`, and return that."""
    weight = module.weight
    assert isinstance(weight, Tensor)
    weight = weight.detach()
    is_transposed = isinstance(module, Conv1D)
    matrix = MappedMatrix(weight.T if is_transposed else weight)
    module._parameters["weight"] = PackedTensor(matrix, torch.float32, is_transposed)  # type: ignore[assignment]
    return matrix
