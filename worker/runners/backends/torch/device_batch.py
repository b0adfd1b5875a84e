"""A `DeviceBatch` is a `ForwardBatch` after one copy has uploaded it to a device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from worker.engine.batch import ForwardBatch, Int32Array
from worker.kernels.transfer import Array, packed_bytes, upload
from worker.kv_cache.spec import CacheGroup
from worker.model.spec import Attention, Decoder
from worker.runners.backends.torch.recurrent import RecurrentMetadata, recurrent_runs, run_table
from worker.sampling.gpu import UploadedParams, params_to_array
from worker.sampling.metadata import TokenParams

RUN_TOKENS = 64  # Attention takes a prefill's queries in runs of this many tokens.
_TABLE_OFFSET_COLUMN = 3


@dataclass(frozen=True)
class AttentionMetadata:
    """This is what attention needs to know about one KV cache group in one step.

    Attention works on runs of consecutive queries. A run is four numbers: its first row, its number
    of rows, its first position, and where its sequence's page table starts in `tables`.
    """

    batch: ForwardBatch
    group_index: int
    group: CacheGroup
    positions: Tensor
    slots: Tensor  # Each row's key and value go to this slot of the cache.
    decodes: Tensor  # Each decoded token is a run of its own, and so is each draft token.
    prefills: Tensor
    tables: Tensor  # All the page tables of all the groups lie end to end.
    last_visible_keys: Tensor | None = None  # This is `ForwardBatch.last_visible_keys`.

    def last_keys_for(self, attention: Attention) -> Tensor | None:
        """Return the last key that each row sees in a layer, unless that is its own position."""
        if self.last_visible_keys is None:
            return None
        return self.last_visible_keys[1 if attention.sliding_window else 0]


@dataclass(frozen=True)
class DeviceBatch:
    """These are one step's inputs on one device. Each tensor has a row for each token."""

    batch: ForwardBatch
    token_ids: Tensor
    positions: Tensor
    adapters: Tensor
    angles: Tensor
    token_params: UploadedParams
    attention: tuple[AttentionMetadata, ...]  # Each KV cache group has one.
    recurrent: RecurrentMetadata


# These are one step's inputs on each of a model's devices.
StepInputs = dict[torch.device, DeviceBatch]


class StagedBatch:
    """These are a batch's arrays on the host, in the order in which they are uploaded.

    For a batch of decodes, each array's offset depends only on the number of rows, because the page
    tables come last. That lets a CUDA graph read its inputs from fixed addresses.
    """

    def __init__(
        self,
        decoder: Decoder,
        groups: tuple[CacheGroup, ...],
        batch: ForwardBatch,
        num_padding_chunks: int = 0,
    ) -> None:
        self._batch = batch
        self._groups = groups
        decodes, prefills = _query_runs(batch)
        self._token_params = [chunk.token_params for chunk in batch.chunks if chunk.num_logits]
        padding = [TokenParams()] * (len(decodes) - len(self._token_params))
        self._runs = recurrent_runs(batch, num_padding_chunks) if decoder.is_recurrent else []
        # A CUDA graph has room for as many runs as rows, though drafts make the runs fewer.
        num_runs = max(len(self._runs), len(decodes)) if self._runs else 0

        self._arrays: list[Array] = [
            batch.token_ids,
            batch.positions,
            batch.adapters,
            decoder.angles(batch.spans),
            params_to_array(self._token_params + padding),
            run_table(self._runs, num_runs),
        ]
        for index in range(len(groups)):
            tables_start = index * batch.page_tables.shape[1]
            self._arrays.append(batch.slots[index])
            self._arrays.append(_with_tables_at(decodes, tables_start))
            self._arrays.append(_with_tables_at(prefills, tables_start))
        self._arrays.append(batch.page_tables.reshape(-1))

    @property
    def nbytes(self) -> int:
        return packed_bytes(self._arrays)

    def upload(self, device: torch.device, into: Tensor | None = None) -> DeviceBatch:
        tensors = upload(self._arrays, device, into)
        token_ids, positions, adapters, angles, token_params, runs, *per_group, tables = tensors
        last_keys = None
        if self._batch.last_visible_keys is not None:
            [last_keys] = upload([self._batch.last_visible_keys], device)
        attention = []
        for index, group in enumerate(self._groups):
            slots, decodes, prefills = per_group[3 * index : 3 * index + 3]
            attention.append(
                AttentionMetadata(
                    self._batch,
                    index,
                    group,
                    positions,
                    slots,
                    decodes,
                    prefills,
                    tables,
                    last_keys,
                )
            )
        return DeviceBatch(
            self._batch,
            token_ids,
            positions,
            adapters,
            angles,
            UploadedParams(self._token_params, token_params),
            tuple(attention),
            RecurrentMetadata(self._runs, runs),
        )


def _query_runs(batch: ForwardBatch) -> tuple[Int32Array, Int32Array]:
    """Return the runs of the decodes and those of the prefills, for the first group."""
    decodes: list[tuple[int, int, int, int]] = []
    prefills: list[tuple[int, int, int, int]] = []
    for index, chunk in enumerate(batch.chunks):
        runs = decodes if chunk.is_decode else prefills
        run_length = 1 if chunk.is_decode else RUN_TOKENS
        for offset in range(0, chunk.size, run_length):
            row = batch.first_rows[index] + offset
            num_rows = min(run_length, chunk.size - offset)
            runs.append((row, num_rows, chunk.start + offset, batch.table_offsets[index]))
    return np.array(decodes, np.int32).reshape(-1, 4), np.array(prefills, np.int32).reshape(-1, 4)


def _with_tables_at(runs: Int32Array, tables_start: int) -> Int32Array:
    shifted = runs.copy()
    shifted[:, _TABLE_OFFSET_COLUMN] += tables_start
    return shifted
