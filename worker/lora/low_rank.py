"""This module computes LoRA's update to a module's output, for all adapters of a batch at once.

It is the only definition in torch. The generic runner, the torch backend and its CUDA graphs all
reach it through `LoRALayer`. The only other one is in the C kernels, which run whole decoder layers
without returning to Python.

The update is two low-rank matmuls: "shrink" multiplies by LoRA A, and "expand" by LoRA B. The
adapters' matrices are concatenated along the rank, so a mixed batch takes two matmuls too. Between
the two, each row zeroes the ranks that belong to other adapters.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from worker.kernels.library import Kernels
from worker.lora.weights import LoRAWeights
from worker.quantization.linear.native import NativeMatrix


class LowRankMatmuls:
    """This class multiplies by LoRA A and LoRA B, in torch."""

    def __init__(self, lora_a: Tensor, lora_b: Tensor, *, is_embedding: bool) -> None:
        self.rank = len(lora_a)
        self._lora_a = lora_a  # [rank, in_features]
        self._lora_b = lora_b  # [rank, out_features]
        self._is_embedding = is_embedding

    def shrink(self, inputs: Tensor) -> Tensor:
        if self._is_embedding:
            return self._lora_a.T[inputs]
        return functional.linear(inputs.float(), self._lora_a)

    def expand(self, low_rank: Tensor) -> Tensor:
        return low_rank @ self._lora_b


class BatchInvariantMatmuls(LowRankMatmuls):
    """This class does the same two matmuls with the C kernels.

    The C backend promises results that do not depend on the batch, but torch rounds a row
    differently according to how many rows there are. That backend runs the embedding and the
    lm_head from Python, so their adapters need this class.
    """

    def __init__(
        self, lora_a: Tensor, lora_b: Tensor, kernels: Kernels, *, is_embedding: bool
    ) -> None:
        super().__init__(lora_a, lora_b, is_embedding=is_embedding)
        self._packed_a = None if is_embedding else NativeMatrix(kernels, lora_a)
        self._packed_b = NativeMatrix(kernels, lora_b.T)

    def shrink(self, inputs: Tensor) -> Tensor:
        if self._packed_a is None:
            return super().shrink(inputs)  # A lookup rounds nothing.
        return self._packed_a.multiply(inputs)

    def expand(self, low_rank: Tensor) -> Tensor:
        return self._packed_b.multiply(low_rank)


@dataclass(frozen=True)
class _ScaleAndBias:
    """These tables of [adapter id, 1, out_features] carry DoRA's magnitude and LoRA B's bias."""

    scale: Tensor
    bias: Tensor


class StackedLoRA:
    """This class holds LoRA A and B of every adapter that has them for one module."""

    def __init__(
        self,
        module: nn.Module,
        weights_by_adapter: dict[int, LoRAWeights],
        *,
        num_adapters: int,
        num_weight_rows: int,
        kernels: Kernels | None,
    ) -> None:
        """Concatenate the matrices of `weights_by_adapter`, whose entries must all have them.

        Adapters that add tokens have larger matrices than others, so all are padded to fit a
        weight of `num_weight_rows`. With `kernels`, the matmuls are batch-invariant.
        """
        self.adapter_ids = frozenset(weights_by_adapter)
        is_embedding = isinstance(module, nn.Embedding)
        device = next(module.parameters(recurse=False)).device
        # Some embeddings, such as Gemma's, scale their output, so the update has to be scaled too.
        embed_scale = float(getattr(module, "embed_scale", 1))

        a_blocks = []
        b_blocks = []
        adapter_id_of_rank: list[int] = []
        ranks_by_adapter: dict[int, slice] = {}
        for adapter_id, weights in weights_by_adapter.items():
            assert weights.lora_a is not None and weights.lora_b is not None
            a_block = weights.lora_a
            b_block = weights.lora_b.T
            if is_embedding:
                a_block = pad_columns(a_block, num_weight_rows, fill=0)
            else:
                b_block = pad_columns(b_block, num_weight_rows, fill=0)
            a_blocks.append(a_block)
            b_blocks.append(b_block * embed_scale)
            first_rank = len(adapter_id_of_rank)
            adapter_id_of_rank.extend([adapter_id] * len(a_block))
            ranks_by_adapter[adapter_id] = slice(first_rank, len(adapter_id_of_rank))
        lora_a = torch.cat(a_blocks).to(device)
        lora_b = torch.cat(b_blocks).to(device)
        self._adapter_id_of_rank = torch.tensor(adapter_id_of_rank, device=device)

        # A batch with only one adapter multiplies by views of just that adapter's ranks. Batch-
        # invariant matmuls have no such shortcut, because it could change the order of the sums.
        self._matmuls_by_adapter: dict[int, LowRankMatmuls] = {}
        self._stacked_matmuls: LowRankMatmuls
        if kernels:
            self._stacked_matmuls = BatchInvariantMatmuls(
                lora_a, lora_b, kernels, is_embedding=is_embedding
            )
        else:
            self._stacked_matmuls = LowRankMatmuls(lora_a, lora_b, is_embedding=is_embedding)
            for adapter_id, ranks in ranks_by_adapter.items():
                self._matmuls_by_adapter[adapter_id] = LowRankMatmuls(
                    lora_a[ranks], lora_b[ranks], is_embedding=is_embedding
                )

        self._scale_and_bias = _stack_scales_and_biases(
            weights_by_adapter, num_adapters, lora_b.shape[1], device
        )

    def apply(self, inputs: Tensor, outputs: Tensor, adapter_ids: Tensor | int) -> Tensor:
        """Return the module's `outputs`, of [rows, tokens, out_features], with LoRA applied.

        `adapter_ids` has an id for each row, or is the one id of all rows.
        """
        matmuls = self._stacked_matmuls
        if isinstance(adapter_ids, int):
            if adapter_ids in self._matmuls_by_adapter:
                matmuls = self._matmuls_by_adapter[adapter_ids]
            else:
                adapter_ids = torch.tensor([adapter_ids])

        low_rank = matmuls.shrink(inputs).reshape(*outputs.shape[:2], matmuls.rank)
        if isinstance(adapter_ids, Tensor):
            is_own_rank = adapter_ids[:, None, None] == self._adapter_id_of_rank
            low_rank = torch.where(is_own_rank, low_rank, 0)
        outputs = outputs + matmuls.expand(low_rank)

        if tables := self._scale_and_bias:
            return outputs * tables.scale[adapter_ids] + tables.bias[adapter_ids]
        return outputs


def _stack_scales_and_biases(
    weights_by_adapter: dict[int, LoRAWeights],
    num_adapters: int,
    out_features: int,
    device: torch.device,
) -> _ScaleAndBias | None:
    """Return the tables of all adapters, or None if no adapter has a scale or a bias."""
    all_weights = weights_by_adapter.values()
    if all(weights.output_scale is None and weights.output_bias is None for weights in all_weights):
        return None
    scale = torch.ones(num_adapters + 1, 1, out_features)  # The first row is the base model's.
    bias = torch.zeros_like(scale)
    for adapter_id, weights in weights_by_adapter.items():
        if weights.output_scale is not None:
            scale[adapter_id, 0, : len(weights.output_scale)] = weights.output_scale
        if weights.output_bias is not None:
            bias[adapter_id, 0, : len(weights.output_bias)] = weights.output_bias
    return _ScaleAndBias(scale.to(device), bias.to(device))


def pad_columns(values: Tensor, width: int, *, fill: float) -> Tensor:
    """Return the values with their last axis padded on the right to at least `width`."""
    num_missing = width - values.shape[-1]
    if num_missing <= 0:
        return values
    return functional.pad(values, (0, num_missing), value=fill)
