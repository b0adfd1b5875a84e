"""These are the operations of the reference implementation that a faster kernel may replace."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from worker.model.reference.activation import activate
from worker.model.reference.attention import rope_and_store_kv
from worker.model.reference.basics import add_norm
from worker.model.spec import MLP, Attention, Norm

AddNorm = Callable[[Tensor, Tensor | None, float, Norm | None], tuple[Tensor, Tensor]]
Activate = Callable[[MLP, list[Tensor]], Tensor]
RopeAndStoreKV = Callable[[Attention, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Operations:
    """These operations lie between the matmuls. On a GPU, each may be a single Triton kernel."""

    add_norm: AddNorm = add_norm
    activate: Activate = activate
    rope_and_store_kv: RopeAndStoreKV = rope_and_store_kv

    def norm(self, spec: Norm | None, x: Tensor) -> Tensor:
        _, normed = self.add_norm(x, None, 1.0, spec)
        return normed


TORCH_OPERATIONS = Operations()
