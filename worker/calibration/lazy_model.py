"""A `LazyModel` runs a model's own code, and reads each matrix from disk when it is needed.

So only one matrix is ever held in float32, and nothing depends on how a layer is called.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.loading.classes import ModelClasses
from worker.loading.introspection import (
    CausalModel,
    expert_stacks,
    find_embedding,
    find_layers,
    find_lm_head,
    is_linear,
)
from worker.loading.model import build_model, build_skeleton, read_model_weights
from worker.loading.weight_loader import copy_out_of_mapped_files
from worker.loading.weights import stored_float_type
from worker.quantization.linear.base import Matrix
from worker.quantization.linear.tensor import PackedStack, PackedTensor
from worker.quantization.scales import slabs

Passages = list[list[int]]  # Each passage is a list of token ids, and all are equally long.
Multiply = Callable[[Tensor], Tensor]


class MappedMatrix:
    """This is a `Matrix` over a memory-mapped weight of shape [out_features, in_features]."""

    device = torch.device("cpu")

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.shape = (weight.shape[0], weight.shape[1])
        self.nbytes = 0
        self.substitute: Matrix | None = None  # If this is set, it stands in for the weight.

    def multiply(self, x: Tensor) -> Tensor:
        if self.substitute:
            return self.substitute.multiply(x)
        output: Tensor = _MappedMatmul.apply(x.float(), self)  # type: ignore[no-untyped-call]
        return output

    def multiply_original(self, x: Tensor) -> Tensor:
        output = torch.empty(*x.shape[:-1], self.shape[0])
        for first_row, slab in slabs(self.weight):
            output[..., first_row : first_row + len(slab)] = x @ slab.T
        return output

    def rows(self, ids: Tensor) -> Tensor:
        if self.substitute:
            return self.substitute.rows(ids)
        return self.weight[ids].float()

    def assign(self, weight: Tensor) -> None:
        raise NotImplementedError("its code changes its own weights")


class _OverriddenMatrix(MappedMatrix):
    """This matrix leaves its matmul to a function."""

    def __init__(self, weight: Tensor, multiply: Multiply) -> None:
        super().__init__(weight)
        self._multiply = multiply

    def multiply(self, x: Tensor) -> Tensor:
        return self._multiply(x.float())


class _MappedMatmul(torch.autograd.Function):
    """This matmul reads its weight again for the backward pass, so that no copy of it is kept."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: MappedMatrix) -> Tensor:
        context.matrix = matrix
        return matrix.multiply_original(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        [output_gradient] = gradients
        input_gradient = torch.zeros(*output_gradient.shape[:-1], context.matrix.shape[1])
        for first_row, slab in slabs(context.matrix.weight):
            input_gradient += output_gradient[..., first_row : first_row + len(slab)] @ slab
        return input_gradient, None


def by_passage(values: Tensor, num_passages: int, length: int) -> Tensor | None:
    """Return a view of activations as [passages, tokens, features], or None if they are not that.

    Some models put the tokens' axis first, and some flatten the two axes.
    """
    if values.shape[:-1] == (num_passages, length):
        return values
    if values.shape[:-1] == (length, num_passages):
        return values.transpose(0, 1)
    if values.shape[:-1] == (num_passages * length,):
        return values.view(num_passages, length, -1)
    return None


class _StopForwardError(Exception):
    """This ends a forward pass early."""


class LazyModel:
    """This is a model whose linear layers, experts and embedding are `MappedMatrix` objects."""

    def __init__(self, classes: ModelClasses) -> None:
        weights = read_model_weights(classes, build_skeleton(classes))
        self.stored_dtype: torch.dtype = getattr(torch, stored_float_type(weights) or "float32")
        self.model: CausalModel = build_model(classes, self.stored_dtype, weights, lambda _: None)
        self.original_tensors = self.model.state_dict()
        # These are the matrices that transformers would quantize, by the names of their modules,
        # and the experts. An expert has its stack's name, followed by its index.
        self.quantizable: dict[str, MappedMatrix] = {}
        self.skipped_modules: list[str] = []  # These are the other linear layers.
        self.experts_modules: list[nn.Module] = []  # These hold stacks of experts.
        self.lm_head: MappedMatrix | None = None
        num_experts = self._map_experts()
        self.matrices = dict(self.quantizable)  # This also gets all the others, and the embedding.

        lm_head = find_lm_head(self.model)
        embedding = find_embedding(self.model)
        for name, module in self.model.named_modules():
            if not is_linear(module) and module is not embedding:
                continue
            matrix = _map_weight(module)
            self.matrices[name] = matrix
            if module is lm_head:
                self.lm_head = matrix
            is_standard_linear = type(module) is nn.Linear or isinstance(module, Conv1D)
            is_router = matrix.shape[0] <= num_experts
            is_kept = module is lm_head or is_router or self._is_kept_in_fp32(name)
            if is_standard_linear and not is_kept:
                self.quantizable[name] = matrix
            elif module is not embedding:
                self.skipped_modules.append(name)
        copy_out_of_mapped_files(self.model, widen_to_float32=True)

    def overriding(self, multiply_by_name: Mapping[str, Multiply]) -> AbstractContextManager[None]:
        """Within this context, these functions compute the matmuls of the matrices so named."""
        substitutes = {}
        for name, multiply in multiply_by_name.items():
            substitutes[name] = _OverriddenMatrix(self.matrices[name].weight, multiply)
        return self.substituting(substitutes)

    @contextmanager
    def substituting(self, matrix_by_name: Mapping[str, Matrix]) -> Iterator[None]:
        """Within this context, these matrices stand in for those so named."""
        for name, matrix in matrix_by_name.items():
            self.matrices[name].substitute = matrix
        try:
            yield
        finally:
            for name in matrix_by_name:
                self.matrices[name].substitute = None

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

    def lm_head_inputs(self, passages: Passages) -> Tensor:
        """Return what the lm_head would multiply, shaped [tokens, hidden size]."""
        inputs = []

        def keep_input(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            inputs.append(arguments[0].flatten(0, -2))
            raise _StopForwardError

        lm_head = find_lm_head(self.model)
        assert lm_head is not None
        with lm_head.register_forward_pre_hook(keep_input), suppress(_StopForwardError):
            self.logits(passages)
        if not inputs:
            raise ValueError("its code does not call its lm_head")
        return inputs[0]

    def _map_experts(self) -> int:
        """Give each stacked expert a `MappedMatrix`, and return how many experts a stack has."""
        num_experts = 0
        for module_name, module in self.model.named_modules():
            stacks = expert_stacks(module)
            for key, is_transposed in stacks.items():
                experts = []
                for index, weight in enumerate(module.get_parameter(key).detach()):
                    matrix = MappedMatrix(weight.T if is_transposed else weight)
                    self.quantizable[f"{module_name}.{key}.{index}"] = matrix
                    experts.append(PackedTensor(matrix, torch.float32, is_transposed))
                module._parameters[key] = PackedStack(experts)
                num_experts = len(experts)
            if stacks:
                self.experts_modules.append(module)
        if num_experts:
            self.model.set_experts_implementation("eager")  # The others read a whole stack at once.
        return num_experts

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
