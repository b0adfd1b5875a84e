"""This module gives a model's quantized matrices and its experts the Triton matmul."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from worker.model import reference
from worker.model.spec import (
    Attention,
    Decoder,
    LatentAttention,
    Layer,
    MoE,
    Projection,
    find_parts,
)
from worker.quantization.linear.base import DeviceMatrix, FastMatmul
from worker.quantization.linear.device_weight import DeviceWeight
from worker.runners.backends.torch.device_weights import (
    dense_matrices,
    device_matrix_of,
    device_weight_of,
)
from worker.runners.backends.torch.tuning import (
    GroupedExperts,
    MatmulCase,
    MatmulTuner,
    TunedMatmul,
)
from worker.runners.checks import Check, check_fast_path

MATMUL_CHECK = "Triton matmul = plain"
EXPERTS_CHECK = "Triton experts = plain"


@dataclass(frozen=True)
class MergedProjections:
    """This is `Operations.project_all`. Projections of one format share a launch."""

    # Each key is the first of some consecutive projections. Its value has them, and their matmul.
    matmuls: dict[Projection, tuple[list[Projection], FastMatmul]]

    def __call__(self, projections: Sequence[Projection], x: Tensor) -> list[Tensor]:
        outputs = []
        index = 0
        while index < len(projections):
            run, matmul = self.matmuls.get(projections[index], ([], None))
            # An adapter that was loaded later may have replaced one of the projections.
            is_intact = bool(run) and list(projections[index : index + len(run)]) == run
            count = len(run) if is_intact else 1
            merged = matmul(x) if matmul and is_intact else None
            if merged is None:
                outputs.extend(reference.project_all(projections[index : index + count], x))
            else:
                outputs.append(merged)
            index += count
        return outputs


@dataclass(frozen=True)
class ExpertKernels:
    """This is `Operations.grouped_experts`."""

    by_router: dict[Projection, GroupedExperts]
    max_rows: float  # With more rows than this, the loop over the experts is faster.

    def __call__(self, moe: MoE, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor | None:
        if len(x) > self.max_rows:
            return None
        return self.by_router[moe.router](x, expert_ids, weights)


class MatmulSelector:
    """The selector tries the Triton matmul on one model, and keeps the results as checks."""

    def __init__(self, dtype: torch.dtype, max_rows: int, *, as_graph: bool) -> None:
        self.checks: list[Check] = []
        self._max_rows = max_rows
        self._tuner = MatmulTuner(dtype, max_rows, as_graph=as_graph)

    def select_for_matrices(self, matrices: list[DeviceMatrix]) -> None:
        """Give each matrix its fast matmul. This serves a model's own forward."""
        self._select_dense(matrices, groups=[])

    def select_for_decoder(
        self, decoder: Decoder, ops: reference.Operations
    ) -> reference.Operations:
        """Return `ops` with merged projections and grouped experts, as far as those pass."""
        groups = [group for layer in decoder.layers for group in _input_projections(layer)]
        ops = replace(ops, project_all=self._select_dense(dense_matrices(decoder), groups))
        if layers := find_parts(decoder, MoE):
            ops = replace(ops, grouped_experts=self._select_experts(layers, ops))
        return ops

    def _select_dense(
        self, matrices: list[DeviceMatrix], groups: list[tuple[Projection, ...]]
    ) -> reference.ProjectAll:
        merged: dict[Projection, tuple[list[Projection], FastMatmul]] = {}

        def trial() -> str:
            singles = {}
            for matrix in matrices:
                if weight := matrix.device_weight():
                    singles[matrix] = MatmulCase([weight], partial(_multiply_plainly, matrix))
            tuned = self._tuner.tune(list(singles.values()))
            for matrix, matmul in zip(singles, tuned, strict=True):
                matrix.fast_matmul = matmul

            # A merged launch has to beat the separate ones, each of which is now at its fastest.
            runs = [run for group in groups for run in _mergeable_runs(group)]
            cases = [
                MatmulCase(weights, partial(reference.project_all, run)) for run, weights in runs
            ]
            for (run, _), matmul in zip(runs, self._tuner.tune(cases), strict=True):
                merged[run[0]] = (run, matmul)
            return _describe(tuned, len(matrices), self._tuner.row_counts)

        if matrices and not self._check(MATMUL_CHECK, trial):
            for matrix in matrices:
                matrix.fast_matmul = None
        return MergedProjections(merged) if merged else reference.project_all

    def _select_experts(self, layers: list[MoE], ops: reference.Operations) -> ExpertKernels | None:
        kernels = None

        def trial() -> str:
            nonlocal kernels
            grouped, max_rows = self._tuner.tune_experts(layers, ops)
            if max_rows == 0:
                return "not in use, as it is slower on this GPU"
            routers = [moe.router for moe in layers]
            kernels = ExpertKernels(dict(zip(routers, grouped, strict=True)), max_rows)
            return "in use" if max_rows >= self._max_rows else f"in use up to {max_rows} rows"

        self._check(EXPERTS_CHECK, trial)
        return kernels

    def _check(self, name: str, trial: Callable[[], str]) -> bool:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.checks.append(check_fast_path(name, trial))
        return self.checks[-1].passed


def _multiply_plainly(matrix: DeviceMatrix, x: Tensor) -> list[Tensor]:
    return [matrix.multiply_plainly(x).to(x.dtype)]


def _input_projections(layer: Layer) -> list[tuple[Projection, ...]]:
    """Return a layer's groups of projections that have the same input."""
    groups = [layer.mlp.up] if layer.mlp else []
    if isinstance(layer.mixer, Attention):
        groups.append(layer.mixer.qkv)
    elif isinstance(layer.mixer, LatentAttention):
        groups.append(layer.mixer.down)
    elif layer.mixer is not None:
        groups.append(layer.mixer.inputs)
    return groups


def _mergeable_runs(
    projections: tuple[Projection, ...],
) -> list[tuple[list[Projection], list[DeviceWeight]]]:
    """Return each run of quantized projections with one layout, if one launch saves a kernel."""
    weights = {}
    for projection in projections:
        if device_matrix_of(projection.weight) and (weight := device_weight_of(projection)):
            weights[projection] = weight

    def layout_of(projection: Projection) -> object:
        return weights[projection].layout if projection in weights else None

    runs = []
    for layout, members in itertools.groupby(projections, layout_of):
        run = list(members)
        if layout is not None and (len(run) > 1 or run[0].bias is not None):
            runs.append((run, [weights[projection] for projection in run]))
    return runs


def _describe(tuned: list[TunedMatmul], num_matrices: int, row_counts: Sequence[int]) -> str:
    """Say for how many of the matrices the Triton matmul is in use, at each number of rows."""

    def count_in_use(index: int) -> int:
        return sum(matmul.launches[index] is not None for matmul in tuned)

    ranges = []
    for count, indices in itertools.groupby(range(len(row_counts)), count_in_use):
        *_, last = indices
        ranges.append(f"{count} up to {row_counts[last]} rows")
    return f"of {num_matrices} matrices, in use for {', '.join(ranges)}"
