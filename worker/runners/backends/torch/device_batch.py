"""A step's inputs, laid out on the host and sent in one copy."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from worker.engine.batch import Chunk, adapters_of
from worker.kernels.transfer import Array, upload
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.model.spec import Decoder
from worker.sampling.gpu import UploadedParams, params_array
from worker.sampling.metadata import TokenParams

RUN_TOKENS = 64  # of a prefill. Any other run is one token.


@dataclass(frozen=True)
class DeviceBatch:
    """A row for each token. A run is (first row, rows, first position, start of its table)."""

    chunks: list[Chunk]
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # of the cache, that the keys and values go to
    adapters: Tensor
    angles: Tensor
    decodes: Tensor  # runs; each token of a draft has its own
    prefills: Tensor
    dials: UploadedParams
    tables: Tensor  # the sequences' pages, end to end


class Layout:
    """If all chunks decode, where each array lies depends only on the number of rows."""

    def __init__(self, d: Decoder, chunks: list[Chunk]) -> None:
        self._chunks = chunks
        tokens: list[int] = []
        slots: list[int] = []
        tables: list[int] = []
        runs: dict[bool, list[tuple[int, int, int, int]]] = {True: [], False: []}
        for chunk in chunks:
            pages, each = chunk.sequence.pages, 1 if chunk.decodes else RUN_TOKENS
            for at in range(chunk.start, chunk.end, each):
                row = len(tokens) + at - chunk.start
                runs[chunk.decodes].append((row, min(each, chunk.end - at), at, len(tables)))
            tokens += chunk.tokens
            slots += (
                pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE
                for at in range(chunk.start, chunk.end)
            )
            tables += pages[: pages_for(chunk.end)]
        self._dials = [chunk.sequence.dials for chunk in chunks if chunk.rows]
        self.arrays: list[Array] = [
            np.array(tokens, np.int64),
            np.fromiter(chain.from_iterable(range(c.start, c.end) for c in chunks), np.int64),
            np.array(slots, np.int64),
            np.array(adapters_of(chunks), np.int64),
            d.angles(chunks),
            np.array(runs[True], np.int32).reshape(-1, 4),
            np.array(runs[False], np.int32).reshape(-1, 4),
            params_array(self._dials + [TokenParams()] * (len(runs[True]) - len(self._dials))),
            np.array(tables, np.int32),
        ]

    def send(self, device: torch.device, into: Tensor | None = None) -> DeviceBatch:
        *first, dials, tables = upload(self.arrays, device, into)
        tokens, positions, slots, adapters, angles, *runs = first
        sent = UploadedParams(self._dials, dials)
        return DeviceBatch(
            self._chunks, tokens, positions, slots, adapters, angles, runs[0], runs[1], sent, tables
        )
