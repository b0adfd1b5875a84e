"""Forwards through a model's own code, in which each matrix is read from disk when it is needed.

So only one matrix is ever held in float32, and nothing depends on how a layer is called.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.loading.classes import ModelClasses
from worker.loading.introspection import (
    CausalModel,
    find_embedding,
    find_head,
    find_layers,
    is_linear,
)
from worker.loading.model import fill, skeleton_of, weights_of
from worker.loading.packing import detach_the_rest
from worker.loading.weights import stored_type
from worker.quantization.linear.tensor import PackedTensor
from worker.quantization.scales import slabs


@dataclass(eq=False)
class Mapped:
    weight: Tensor  # [outputs, inputs]
    instead: Callable[[Tensor], Tensor] | None = None  # from the inputs, the values to use
    nbytes: int = 0
    device = torch.device("cpu")

    def __post_init__(self) -> None:
        self.shape = (self.weight.shape[0], self.weight.shape[1])

    def multiply(self, x: Tensor) -> Tensor:
        if self.instead:
            return x.float() @ self.instead(x).T
        y = torch.empty(*x.shape[:-1], self.shape[0])
        for first, slab in slabs(self.weight):
            y[..., first : first + len(slab)] = x.float() @ slab.T
        return y

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float()

    def assign(self, weight: Tensor) -> None:
        raise NotImplementedError("its code changes its own weights")


class _EnoughError(Exception):
    pass


class LazyModel:
    def __init__(self, classes: ModelClasses) -> None:
        weights = weights_of(classes, skeleton_of(classes))
        self.floats: torch.dtype = getattr(torch, stored_type(weights) or "float32")
        model: CausalModel = fill(classes, self.floats, weights, lambda _: None)
        self.model, self.tensors = model, model.state_dict()
        self.matrices: dict[str, Mapped] = {}  # those that transformers would quantise
        self.spared: list[str] = []
        head, embedding = find_head(model), find_embedding(model)
        for name, module in model.named_modules():
            if is_linear(module) or module is embedding:
                weight, turned = module.weight.detach(), isinstance(module, Conv1D)
                matrix = Mapped(weight.T if turned else weight)
                module._parameters["weight"] = PackedTensor(matrix, torch.float32, turned)
                kept = any(
                    part in name for part in getattr(model, "_keep_in_fp32_modules", None) or ()
                )
                if (turned or type(module) is nn.Linear) and module is not head and not kept:
                    self.matrices[name] = matrix
                elif module is not embedding:
                    self.spared.append(name)
        detach_the_rest(model, torch.float32)

    @torch.inference_mode()
    def logits(self, passages: list[list[int]]) -> Tensor:
        ids = torch.tensor(passages)
        logits: Tensor = self.model(input_ids=ids, use_cache=False, return_dict=True).logits
        return logits

    def run_layers(self, passages: list[list[int]]) -> None:
        """The logits of so many tokens would take gigabytes."""

        def stop(*_: object) -> None:
            raise _EnoughError

        with find_layers(self.model)[1][-1].register_forward_hook(stop), suppress(_EnoughError):
            self.logits(passages)
