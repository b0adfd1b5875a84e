"""After running out of memory, the engine takes smaller steps for a while."""

import logging

from worker.engine.scheduled_chunk import ScheduledChunk
from worker.engine.scheduler import Scheduler

log = logging.getLogger(__name__)

_STEPS_BEFORE_GROWTH = 64
_MIN_STEP_TOKENS = 16


class OutOfMemoryBackoff:
    """The backoff shrinks steps that run out of memory.

    It halves the scheduler's limits on a failure, and raises them again as steps succeed.
    """

    def __init__(self, scheduler: Scheduler, chunked_prefill: bool) -> None:
        self._scheduler = scheduler
        self._chunked_prefill = chunked_prefill
        self._max_batch_size = scheduler.max_batch_size
        self._max_step_tokens = scheduler.max_step_tokens
        self._num_good_steps = 0

    def shrink(self, chunks: list[ScheduledChunk]) -> bool:
        """Halve the prefill or else the batch. Return False if neither can be any smaller."""
        scheduler = self._scheduler
        longest = max(chunk.size for chunk in chunks)
        batch_size = min(len(scheduler.running), scheduler.max_batch_size)
        if self._chunked_prefill and _MIN_STEP_TOKENS < longest <= scheduler.max_step_tokens:
            scheduler.max_step_tokens = max(_MIN_STEP_TOKENS, longest // 2)
        elif batch_size > 1:
            scheduler.max_batch_size = batch_size // 2
        else:
            return False
        self._num_good_steps = 0
        log.warning(
            "Out of memory: retrying with at most %d sequences and %d tokens a step",
            scheduler.max_batch_size,
            scheduler.max_step_tokens,
        )
        return True

    def restore_batch_size(self) -> None:
        """Undo the shrinking of the batch, once a single sequence has turned out to be at fault."""
        self._scheduler.max_batch_size = self._max_batch_size

    def record_success(self) -> None:
        self._num_good_steps += 1
        if self._num_good_steps % _STEPS_BEFORE_GROWTH:
            return
        scheduler = self._scheduler
        scheduler.max_batch_size = min(self._max_batch_size, scheduler.max_batch_size * 3 // 2 + 1)
        scheduler.max_step_tokens = min(self._max_step_tokens, scheduler.max_step_tokens * 2)
