"""This module chooses between the Triton matmul and the plain one, by shape and range of rows.

Both are timed on the user's GPU with the model's own matrices, so a card on which bitsandbytes is
faster keeps it. A launch that wins is compared with the plain matmul before it is used.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from worker.model import reference
from worker.model.spec import MoE
from worker.quantization.linear.device_weight import DeviceWeight
from worker.quantization.linear.tensor import PackedTensor
from worker.runners.backends.torch import comparison, timing
from worker.runners.backends.torch.triton_import import import_kernel

ItemT = TypeVar("ItemT")
Launch = Hashable  # This is one way to run a matmul, which only the matmul itself reads.

# Each of these is timed, and stands for the range of rows that it ends. The last has no end.
_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
# A timing passes over several layers, because one matrix alone would stay in the L2 cache.
_TIMED_BYTES = 256 << 20
_MAX_TIMED_LAYERS = 16


class Matmul(Protocol):
    """This is what the tuner uses of `triton.matmul.Matmul`."""

    def launches(self, num_rows: int) -> Sequence[Launch]: ...

    def __call__(self, x: Tensor, launch: Launch) -> Tensor: ...


class GroupedExperts(Protocol):
    """This is what the tuner uses of `triton.experts.GroupedExperts`."""

    layout: Hashable

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor: ...


class MatmulCase(NamedTuple):
    """A case to time is some matrices with one input, and the plain way to multiply by them."""

    weights: list[DeviceWeight]
    plain: Callable[[Tensor], list[Tensor]]


@dataclass(frozen=True)
class TunedMatmul:
    """This is the Triton matmul for the ranges of rows in which it is the faster one."""

    matmul: Matmul
    dtype: torch.dtype
    launches: tuple[Launch | None, ...]  # Each of the first `_ROW_COUNTS` has an entry.

    def __call__(self, x: Tensor) -> Tensor | None:
        num_rows = math.prod(x.shape[:-1])
        index = min(bisect.bisect_left(_ROW_COUNTS, num_rows), len(_ROW_COUNTS) - 1)
        launch = self.launches[index] if index < len(self.launches) else None
        if launch is None or num_rows == 0 or x.dtype != self.dtype:
            return None
        if x.dim() == 2:
            return self.matmul(x, launch)
        return self.matmul(x.reshape(num_rows, -1), launch).view(*x.shape[:-1], -1)


class MatmulTuner:
    """A tuner times and checks the matmuls of one model. A mismatch raises."""

    def __init__(self, dtype: torch.dtype, max_rows: int, *, as_graph: bool) -> None:
        self.row_counts = _ROW_COUNTS[: bisect.bisect_left(_ROW_COUNTS, max_rows) + 1]
        self._dtype = dtype
        self._as_graph = as_graph

    def tune(self, cases: Sequence[MatmulCase]) -> list[TunedMatmul]:
        """Return a matmul for each case. Cases of one shape and format are timed together."""
        new_matmul = import_kernel("matmul.Matmul")
        matmuls = [new_matmul(case.weights, self._dtype) for case in cases]
        tuned = {}
        for indices in _grouped(range(len(cases)), lambda index: _shape(cases[index])):
            weights = cases[indices[0]].weights
            nbytes = sum(weight.tensors.codes.nbytes for weight in weights)
            timed = indices[: min(_MAX_TIMED_LAYERS, math.ceil(_TIMED_BYTES / nbytes))]
            launches = self._choose([cases[i] for i in timed], [matmuls[i] for i in timed])
            for index in indices:
                tuned[index] = TunedMatmul(matmuls[index], self._dtype, launches)
        return [tuned[index] for index in range(len(cases))]

    def tune_experts(
        self, layers: Sequence[MoE], ops: reference.Operations
    ) -> tuple[list[GroupedExperts], float]:
        """Return each layer's grouped matmuls, and up to how many rows they beat the plain loop."""
        new_grouped = import_kernel("experts.GroupedExperts")
        grouped = [new_grouped(moe, self._dtype, ops.activate) for moe in layers]
        max_rows = math.inf
        for [(moe, experts), *_] in _grouped(
            list(zip(layers, grouped, strict=True)), _expert_shape
        ):
            max_rows = min(max_rows, self._rows_for_grouping(moe, experts, ops))
        return grouped, max_rows

    def _choose(self, cases: list[MatmulCase], matmuls: list[Matmul]) -> tuple[Launch | None, ...]:
        first_weight = cases[0].weights[0]
        device = first_weight.tensors.codes.device
        inputs = self._random_inputs(first_weight.format.num_inputs, device)
        choices = []
        for num_rows in self.row_counts:
            x = inputs[:num_rows]
            actions: dict[Launch | None, list[Callable[[], object]]] = {}
            actions[None] = [partial(case.plain, x) for case in cases]
            for launch in matmuls[0].launches(num_rows):
                actions[launch] = [partial(matmul, x, launch) for matmul in matmuls]
            seconds = {}
            for choice, calls in actions.items():
                run = partial(_call_each, calls)
                seconds[choice] = timing.gpu_seconds(run, device, as_graph=self._as_graph)
            choices.append(min(seconds, key=seconds.__getitem__))

        for choice, num_rows in dict(zip(choices, self.row_counts, strict=True)).items():
            if choice is not None:
                x = inputs[: max(1, num_rows - 1)]  # The last tile is then not full.
                expected = torch.cat(cases[-1].plain(x), 1)
                actual = matmuls[-1](x, choice)
                comparison.require_close(actual, expected, comparison.QUANTIZED_TOLERANCE)
        return tuple(choices)

    def _rows_for_grouping(
        self, moe: MoE, grouped: GroupedExperts, ops: reference.Operations
    ) -> float:
        down = moe.experts[0].down
        device = down.weight.device
        tolerance = comparison.TOLERANCE[self._dtype]
        if isinstance(down.weight, PackedTensor):
            tolerance = 2 * comparison.QUANTIZED_TOLERANCE  # Two matmuls follow each other.
        inputs = self._random_inputs(down.out_features, device)
        weights, expert_ids = torch.rand(len(inputs), len(moe.experts)).to(device).topk(moe.top_k)

        fastest_up_to = 0
        for num_rows in self.row_counts:
            arguments = (inputs[:num_rows], expert_ids[:num_rows], weights[:num_rows])
            plain = partial(reference.loop_over_experts, moe, *arguments, ops)
            ours = partial(grouped, *arguments)
            # The plain loop waits for the host, so no graph can hide its launches.
            plain_seconds = timing.gpu_seconds(plain, device, as_graph=False)
            if timing.gpu_seconds(ours, device, as_graph=self._as_graph) > plain_seconds:
                return fastest_up_to
            comparison.require_close(ours(), plain(), tolerance)
            fastest_up_to = num_rows
        return math.inf if fastest_up_to == _ROW_COUNTS[-1] else fastest_up_to

    def _random_inputs(self, num_inputs: int, device: torch.device) -> Tensor:
        return torch.randn(self.row_counts[-1], num_inputs).to(device, self._dtype)


def _call_each(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()


def _grouped(items: Sequence[ItemT], key: Callable[[ItemT], Hashable]) -> list[list[ItemT]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _shape(case: MatmulCase) -> Hashable:
    return case.weights[0].layout, tuple(weight.num_outputs for weight in case.weights)


def _expert_shape(layer: tuple[MoE, GroupedExperts]) -> Hashable:
    moe, grouped = layer
    return grouped.layout, len(moe.experts), moe.top_k
