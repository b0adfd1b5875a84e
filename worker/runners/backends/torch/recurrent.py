"""This runs a step's recurrent layers in plain torch, one sequence after another."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worker.engine.batch import ForwardBatch, Int32Array
from worker.kernels.transfer import upload
from worker.model import reference
from worker.model.spec import Recurrent


class RecurrentRun(NamedTuple):
    """A run is the consecutive rows of one sequence."""

    first_row: int
    num_tokens: int
    state_slot: int
    is_first: bool  # The sequence starts here, so its state counts as zero.
    updates_state: bool  # A run with draft tokens leaves the state as it is.


# This run fills a table up. It reads and writes nothing.
_EMPTY_RUN = RecurrentRun(0, 0, 0, is_first=True, updates_state=False)


class RecurrentMetadata(NamedTuple):
    """This class holds a step's recurrent runs, on the host and as a table on one device."""

    runs: list[RecurrentRun]
    table: Tensor  # It has a row for each run, and may end in empty ones.

    @classmethod
    def upload(cls, runs: list[RecurrentRun], device: torch.device) -> "RecurrentMetadata":
        [table] = upload([run_table(runs, len(runs))], device)
        return cls(runs, table)


# Given a layer, its projections' output, its states as [slots, size] and the runs, this returns the
# result of `reference.recur` for each row. A row that no run covers may get anything.
RecurrentKernel = Callable[[Recurrent, Tensor, Tensor, RecurrentMetadata], Tensor]


def recurrent_runs(batch: ForwardBatch, num_padding_chunks: int = 0) -> list[RecurrentRun]:
    """Return a run for each chunk. The last few may only pad the batch, and own no state."""
    num_real_chunks = len(batch.chunks) - num_padding_chunks
    runs = []
    for index, chunk in enumerate(batch.chunks):
        runs.append(
            RecurrentRun(
                batch.first_rows[index],
                chunk.size,
                chunk.state_slot,
                is_first=chunk.start == 0,
                updates_state=index < num_real_chunks and not chunk.has_draft,
            )
        )
    return runs


def run_table(runs: list[RecurrentRun], length: int) -> Int32Array:
    padded = runs + [_EMPTY_RUN] * (length - len(runs))
    return np.array(padded, np.int32).reshape(length, len(RecurrentRun._fields))


def recur_sequentially(
    mixer: Recurrent, projected: Tensor, states: Tensor, metadata: RecurrentMetadata
) -> Tensor:
    """Call the reference implementation for each run."""
    results = states.new_zeros(len(projected), mixer.out.in_features)
    for run in metadata.runs:
        state = states[run.state_slot]
        if not run.updates_state:
            state = state.clone()
        if run.is_first:
            state.zero_()
        rows = slice(run.first_row, run.first_row + run.num_tokens)
        results[rows] = reference.recur(mixer, projected[rows], state)
    return results
