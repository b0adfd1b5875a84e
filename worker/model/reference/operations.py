"""This module lists the reference implementation's operations that a backend may replace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worker.model.reference.activation import activate
from worker.model.reference.attention import rope_and_store_kv
from worker.model.reference.basics import add_norm, project_all
from worker.model.spec import MLP, Attention, MoE, Norm, Projection

AddNorm = Callable[[Tensor, Tensor | None, float, Norm | None], tuple[Tensor, Tensor]]
Activate = Callable[[MLP, list[Tensor]], Tensor]
RopeAndStoreKV = Callable[[Attention, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
ProjectAll = Callable[[Sequence[Projection], Tensor], list[Tensor]]
# This takes the arguments of `loop_over_experts`. It returns None to leave a step to that loop.
GroupedExpertsOp = Callable[[MoE, Tensor, Tensor, Tensor], Tensor | None]
Move = Callable[[list[Tensor], torch.device], list[Tensor]]


def move(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Bring tensors to the device on which the forward goes on. Nothing else crosses devices."""
    return [tensor.to(device) for tensor in tensors]


@dataclass(frozen=True)
class Operations:
    """A forward calls the operations of this table, which a GPU fills with Triton kernels."""

    add_norm: AddNorm = add_norm
    activate: Activate = activate
    rope_and_store_kv: RopeAndStoreKV = rope_and_store_kv
    project_all: ProjectAll = project_all
    grouped_experts: GroupedExpertsOp | None = None
    move: Move = move

    def norm(self, spec: Norm | None, x: Tensor) -> Tensor:
        _, normed = self.add_norm(x, None, 1.0, spec)
        return normed


TORCH_OPERATIONS = Operations()
