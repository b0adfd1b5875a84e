"""This runs a step's recurrent layers in plain torch, one sequence after another."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from worker.engine.batch import ForwardBatch
from worker.model import reference
from worker.model.spec import Recurrent


class RecurrentRun(NamedTuple):
    """A run is the consecutive rows of one sequence."""

    first_row: int
    num_tokens: int
    state_slot: int
    is_first: bool  # The sequence starts here, so its state counts as zero.
    updates_state: bool  # A run with draft tokens leaves the state as it is.


# Given a layer, its projections' output and its states as [slots, size], this returns the result of
# `reference.recur` for each row. A row that no run covers may get anything.
LayerRecurrence = Callable[[Recurrent, Tensor, Tensor], Tensor]
# This prepares the recurrence for one step's runs on one device.
RecurrentKernel = Callable[[list[RecurrentRun], torch.device], LayerRecurrence]


def recurrent_runs(batch: ForwardBatch) -> list[RecurrentRun]:
    runs = []
    for chunk, first_row in zip(batch.chunks, batch.first_rows, strict=False):
        is_first = chunk.start == 0
        runs.append(
            RecurrentRun(first_row, chunk.size, chunk.state_slot, is_first, not chunk.has_draft)
        )
    return runs


class SequentialRecurrence:
    """This calls the reference implementation for each run."""

    def __init__(self, runs: list[RecurrentRun], device: torch.device) -> None:
        self._runs = runs

    def __call__(self, mixer: Recurrent, projected: Tensor, states: Tensor) -> Tensor:
        results = states.new_zeros(len(projected), mixer.out.in_features)
        for run in self._runs:
            state = states[run.state_slot]
            if not run.updates_state:
                state = state.clone()
            if run.is_first:
                state.zero_()
            rows = slice(run.first_row, run.first_row + run.num_tokens)
            results[rows] = reference.recur(mixer, projected[rows], state)
        return results
