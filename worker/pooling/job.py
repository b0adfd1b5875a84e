"""A job is the tokenized inputs of one request, and the results that they have so far."""

import time
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from worker.engine.batch import Int32Array
from worker.sampling.params import FloatArray


class PoolingInput(NamedTuple):
    """This is one text, or one pair of a query and a document."""

    token_ids: Int32Array
    type_ids: Int32Array | None = None  # BERT is told which tokens belong to the second text.
    num_unpooled: int = 0  # So many tokens at the start are a prompt that the pooling leaves out.


class PoolingJob:
    """The future gets a row for each input. Cancelling it drops the inputs that have not run."""

    def __init__(self, inputs: list[PoolingInput], dimensions: int | None = None) -> None:
        self.inputs = inputs
        self.dimensions = dimensions
        self.num_tokens = sum(len(each.token_ids) for each in inputs)
        self.future: Future[FloatArray] = Future()
        self.submitted_at = time.monotonic()
        self.queued_seconds: float | None = None
        # These are the indices of the inputs that have yet to run, with the longest last.
        self.pending = sorted(range(len(inputs)), key=self.length_of)
        self._rows: dict[int, FloatArray] = {}

    def length_of(self, index: int) -> int:
        return len(self.inputs[index].token_ids)

    def record(self, index: int, row: FloatArray) -> None:
        self._rows[index] = row

    @property
    def is_complete(self) -> bool:
        return len(self._rows) == len(self.inputs)

    def result(self) -> FloatArray:
        return np.stack([self._rows[index] for index in range(len(self.inputs))])
