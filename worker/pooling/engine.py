"""The pooling engine batches the inputs of all requests by their length, on one thread."""

import bisect
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import InvalidStateError
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from worker.engine.stats import EngineStats, Outcome, StatLogger
from worker.engine.turns import ComputeLock
from worker.errors import (
    GenerationError,
    QueueFullError,
    UnavailableError,
    is_device_lost,
    summarize_error,
)
from worker.pooling.job import PoolingInput, PoolingJob
from worker.sampling.params import FloatArray

log = logging.getLogger(__name__)

# An input joins a batch only if at most this share of it, or so many tokens, would be padding.
_MAX_PADDING_SHARE = 0.15
_MAX_PADDING_TOKENS = 4
_INPUTS_PER_QUEUE_SLOT = 32  # --max-queue counts so many inputs as one sequence.
_MIN_NORM = 1e-12


class BatchLimits(NamedTuple):
    """Batch limits bound the size of a pooling batch, and of the queue before it."""

    max_tokens: int
    max_queue: int
    max_inputs: int | None = None  # This is 1 for a model that padding would disturb.


class _Item(NamedTuple):
    job: PoolingJob
    position: int


class PoolingEngine:
    """The jobs take turns to start a batch, so a query never waits for a whole bulk request.

    Only `submit`, `stats` and `stop` are thread-safe.
    """

    def __init__(
        self,
        forward: Callable[[Sequence[PoolingInput]], FloatArray],
        normalizes: bool,
        limits: BatchLimits,
        turns: ComputeLock,
    ) -> None:
        self.forward = forward
        self.stat_logger = StatLogger()
        self._normalizes = normalizes
        self._limits = limits
        self._turns = turns
        self._condition = threading.Condition()
        self._jobs: deque[PoolingJob] = deque()
        self._failure: str | None = None
        self._died = False
        self._num_running = 0
        self._step_started_at: float | None = None

    def submit(self, job: PoolingJob) -> None:
        with self._condition:
            if self._failure:
                raise UnavailableError(self._failure)
            num_waiting = self._num_waiting()
            room = _INPUTS_PER_QUEUE_SLOT * self._limits.max_queue
            if num_waiting and num_waiting + len(job.inputs) > room:
                raise QueueFullError.for_limit(self._limits.max_queue)
            self._jobs.appendleft(job)
            self._condition.notify()

    def stats(self) -> EngineStats:
        started_at = self._step_started_at
        with self._condition:
            num_waiting = self._num_waiting()
        return EngineStats(
            running=self._num_running,
            waiting=num_waiting,
            cache_usage=0.0,
            step_seconds=0.0 if started_at is None else time.monotonic() - started_at,
            failure=self._failure,
            died=self._died,
        )

    def stop(self, reason: str) -> None:
        """Fail every job at once, without waiting for the current batch."""
        with self._condition:
            self._failure = self._failure or reason
            jobs = list(self._jobs)
            self._condition.notify()
        for job in jobs:
            self._fail(job, UnavailableError(self._failure))

    def run(self) -> None:
        """Run batches until `stop` is called."""
        try:
            while batch := self._next_batch():
                self._num_running = len(batch)
                with self._turns:
                    self._step_started_at = time.monotonic()
                    self._compute(batch)
                    self._step_started_at = None
                self._num_running = 0
        except BaseException as error:
            log.exception("The engine has died")
            self._died = True
            self.stop(f"The engine has died: {summarize_error(error)}")
        del self.forward  # Clients may keep this object, and it must not keep the weights.

    def _num_waiting(self) -> int:
        return sum(len(job.pending) for job in self._jobs if not job.future.done())

    def _next_batch(self) -> list[_Item]:
        """Wait for work. Return the longest input of the first job, and others of like length."""
        with self._condition:
            self._drop_ended_jobs()
            while not self._jobs and not self._failure:
                self._condition.wait()
                self._drop_ended_jobs()
            if self._failure:
                return []
            longest = self._jobs[0].length_of(self._jobs[0].pending[-1])
            shortest = longest - max(_MAX_PADDING_TOKENS, int(_MAX_PADDING_SHARE * longest))
            size = self._limits.max_inputs or max(1, self._limits.max_tokens // longest)

            batch: list[_Item] = []
            for job in self._jobs:
                start = bisect.bisect_left(job.pending, shortest, key=job.length_of)
                end = bisect.bisect_right(job.pending, longest, key=job.length_of)
                start = max(start, end - (size - len(batch)))
                batch.extend(_Item(job, position) for position in job.pending[start:end])
                del job.pending[start:end]
            self._jobs.rotate(-1)
            return batch

    def _drop_ended_jobs(self) -> None:
        for job in [job for job in self._jobs if job.future.done()]:
            self._jobs.remove(job)
            outcome: Outcome = "cancelled"
            if not job.future.cancelled():
                outcome = "error" if job.future.exception() else "stop"
            self.stat_logger.ended(outcome)

    def _compute(self, batch: list[_Item]) -> None:
        """Run a batch. If that fails, run each input alone, so that only its own job fails."""
        for job, _ in batch:
            if job.queued_seconds is None:
                job.queued_seconds = time.monotonic() - job.submitted_at
                self.stat_logger.started(job.queued_seconds, job.num_tokens, 0)
        try:
            rows = self.forward([job.inputs[position] for job, position in batch])
        except Exception as error:
            if is_device_lost(error):
                raise
            if len(batch) == 1:
                log.error("An input failed", exc_info=error)
                self._fail(
                    batch[0].job, GenerationError(f"The model failed: {summarize_error(error)}")
                )
                return
        else:
            for item, row in zip(batch, rows, strict=True):
                self._record(item, row)
            return
        # This is outside the handler, so that the failed forward's tensors have been freed.
        for item in batch:
            self._compute([item])

    def _record(self, item: _Item, row: FloatArray) -> None:
        job = item.job
        if not np.isfinite(row).all():
            self._fail(job, GenerationError("The model produced NaN or infinite values."))
            return
        row = row[: job.dimensions]
        if self._normalizes:
            row = row / np.maximum(np.linalg.norm(row), _MIN_NORM)
        job.record(item.position, row)
        if job.is_complete:
            with suppress(InvalidStateError):  # Its client has left, or the engine was stopped.
                job.future.set_result(job.result())

    def _fail(self, job: PoolingJob, error: Exception) -> None:
        with suppress(InvalidStateError):
            job.future.set_exception(error)
