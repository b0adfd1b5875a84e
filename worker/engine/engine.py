"""The engine runs on one thread. Each step is: schedule, run the forward, sample, emit."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from streaming import TokenStreamer
from worker.engine.backoff import OutOfMemoryBackoff
from worker.engine.batch import ForwardOutput
from worker.engine.cost_model import CostModel
from worker.engine.inbox import Inbox
from worker.engine.output_processor import OutputProcessor
from worker.engine.prefill_budget import spare_work
from worker.engine.request import Decode, EngineRequest
from worker.engine.request_state import RequestState
from worker.engine.runner import Runner
from worker.engine.scheduled_chunk import ScheduledChunk
from worker.engine.scheduler import Scheduler
from worker.engine.speculative.draft_model import LoadedDraftModel
from worker.engine.speculative.ngram_cache import NgramCache
from worker.engine.speculative.planner import DraftPlanner
from worker.engine.speculative.speculator import Speculator
from worker.engine.stats import EngineStats, Outcome, StatLogger
from worker.engine.turns import ComputeLock
from worker.errors import (
    GenerationError,
    QueueFullError,
    TokenwellError,
    UnavailableError,
    is_device_lost,
    is_out_of_memory,
    summarize_error,
)
from worker.kv_cache.hybrid import HybridCacheManager
from worker.kv_cache.manager import KVCacheManager
from worker.kv_cache.padded import PaddedCacheManager
from worker.kv_cache.paged import PagedCacheManager
from worker.sequence import Sequence, SequenceInfo

log = logging.getLogger(__name__)


class EngineOptions(Protocol):
    """This protocol names the fields of `WorkerOptions` that the engine reads."""

    max_batch_size: int
    max_step_tokens: int
    max_pause: float
    max_queue: int
    speculation: bool


class Engine:
    """The engine runs the step loop. Its public methods but `run` are thread-safe."""

    def __init__(
        self,
        runner: Runner,
        num_pages: int,
        decode: Decode,
        options: EngineOptions,
        draft_model: LoadedDraftModel | None = None,
        turns: ComputeLock | None = None,
    ) -> None:
        self.runner = runner
        self.stat_logger = StatLogger()
        self.died = False
        self._decode = decode
        self._options = options
        self._turns = turns or ComputeLock()
        self._inbox = Inbox()
        self._request_ids = itertools.count()
        self._states: dict[Sequence, RequestState] = {}
        self._step_started_at: float | None = None

        traits = runner.traits
        self.scheduler = Scheduler(
            self._make_cache_manager(num_pages),
            traits,
            options.max_batch_size,
            options.max_step_tokens,
            on_preempt=self._on_preempt,
        )
        self._backoff = OutOfMemoryBackoff(self.scheduler, traits.chunked_prefill)
        self._costs = CostModel(traits)
        self._prefill_budget = partial(spare_work, self._costs, options.max_pause)
        self._speculates = options.speculation and traits.verifies_drafts
        self._ngram_cache = NgramCache()
        planner = DraftPlanner(self._costs, traits, options.max_pause, options.max_batch_size)
        self._speculator = Speculator(self.scheduler, planner, draft_model)

    def submit(self, requests: list[EngineRequest]) -> list[TokenStreamer]:
        """Queue the sequences of one client request: either all of them, or none."""
        require_room = partial(self._require_room, len(requests))
        require_room()  # Setting the sequences up takes time, so a full queue refuses them first.
        request_id = next(self._request_ids)
        states = []
        for request in requests:
            states.append(RequestState(request, request_id, self._decode, self._inbox.cancel))
        self._inbox.submit(states, require_room)
        return [state.streamer for state in states]

    def between_steps(self, task: Callable[[], None]) -> Future[None]:
        """Have the engine's thread run a task, which may therefore change the model."""
        return self._inbox.add_task(task)

    def stats(self) -> EngineStats:
        started_at = self._step_started_at
        return EngineStats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting) + self._inbox.num_arrivals,
            cache_usage=self.scheduler.cache.usage,
            step_seconds=0.0 if started_at is None else time.monotonic() - started_at,
            failure=self._inbox.closed_reason,
            died=self.died,
        )

    def stop(self, reason: str) -> None:
        """End every stream with an error at once, without waiting for the current step."""
        self._inbox.close(reason)

    def run(self) -> None:
        """Take steps until `stop` is called."""
        try:
            while True:
                self._receive_requests()
                if self._inbox.closed_reason:
                    break
                with self._turns:
                    self._step_started_at = time.monotonic()
                    self._run_tasks()
                    self._step()
                    self._step_started_at = None
        except BaseException as error:
            log.exception("The engine has died")
            self.died = True
            self.stop(f"The engine has died: {summarize_error(error)}")
        # Clients may keep this object, and it must not keep the weights.
        del self.runner, self._speculator

    def _make_cache_manager(self, num_pages: int) -> KVCacheManager:
        # The manager outlives `run`, so it reaches the runner only through this object.
        def copy_page(source: int, target: int) -> None:
            self.runner.copy_page(source, target)

        def copy_state(source: int, target: int) -> None:
            self.runner.copy_state(source, target)

        def lookup_prefix(sequence: SequenceInfo, limit: int) -> int:
            return self.runner.lookup_prefix(sequence, limit)

        traits = self.runner.traits
        layout = traits.cache_layout
        if layout is not None and layout.state_bytes:
            return HybridCacheManager(
                num_pages, traits.num_state_slots, layout, traits.rope, copy_page, copy_state
            )
        if layout is not None:
            return PagedCacheManager(num_pages, layout, traits.rope, copy_page)
        lookup = lookup_prefix if traits.has_own_prefix_cache else None
        return PaddedCacheManager(num_pages, traits.rope, lookup)

    def _require_room(self, num_sequences: int) -> None:
        stats = self.stats()
        if stats.failure:
            raise UnavailableError(stats.failure)
        free_batch_slots = max(0, self._options.max_batch_size - stats.running)
        if stats.waiting + num_sequences > self._options.max_queue + free_batch_slots:
            raise QueueFullError.for_limit(self._options.max_queue)

    def _receive_requests(self) -> None:
        def add(state: RequestState) -> None:
            self._states[state.sequence] = state
            self.scheduler.add(state.sequence)

        for sequence in self._inbox.receive(add, wait=not self._states):
            if state := self._states.get(sequence):
                self._remove(sequence, "cancelled")
                self._inbox.mark_finished(state)

    def _run_tasks(self) -> None:
        for task, future in self._inbox.take_tasks():
            try:
                task()
            except Exception as error:
                future.set_exception(error)
                if is_device_lost(error):
                    raise
            else:
                future.set_result(None)

    def _step(self) -> None:
        chunks = self.scheduler.schedule(self._prefill_budget)
        if not chunks:
            return
        processor = OutputProcessor(self._states)
        # Beside a prefill there is no speculation, since the prompt has a better use for the time.
        if self._speculates and all(chunk.is_decode for chunk in chunks):
            chunks = self._add_drafts(chunks, processor)
        for chunk in chunks:
            self._log_first_step(self._states[chunk.sequence])

        work = self._costs.work_of(chunks)
        started_at = time.perf_counter()
        ran_as_one_batch = False
        for computed, output in self._compute(chunks, processor):
            ran_as_one_batch = computed is chunks  # A retry yields one chunk at a time.
            self._process(computed, output, processor)
        self._speculator.after_step(chunks)
        if ran_as_one_batch:  # The time of a retried step would mislead the cost model.
            self._costs.record(work, time.perf_counter() - started_at)
        self._emit(processor)

    def _add_drafts(
        self, decodes: list[ScheduledChunk], processor: OutputProcessor
    ) -> list[ScheduledChunk]:
        states = [self._states[decode.sequence] for decode in decodes]
        drafts = []
        for state in states:
            propose = partial(state.propose, self._ngram_cache)
            drafts.append(processor.isolated(state.sequence, propose) or [])
        return self._speculator.add_drafts(decodes, [*states], drafts)

    def _compute(
        self, chunks: list[ScheduledChunk], processor: OutputProcessor
    ) -> Iterator[tuple[list[ScheduledChunk], ForwardOutput]]:
        """Run the chunks as one batch. If that fails, run each alone to find the one at fault."""
        try:
            output = self._speculator.run_served_model(self.runner, chunks)
        except Exception as error:
            should_run_separately = self._handle_forward_error(chunks, error, processor)
            if not should_run_separately:
                return
        else:
            self._backoff.record_success()
            yield chunks, output
            return
        # This is outside the handler, so that the failed forward's tensors have been freed.
        for chunk in chunks:
            yield from self._compute([chunk], processor)

    def _handle_forward_error(
        self, chunks: list[ScheduledChunk], error: Exception, processor: OutputProcessor
    ) -> bool:
        """Handle a failed forward, and return True if each chunk should now be run alone.

        Otherwise, whatever has not been failed here is scheduled again in the next step.
        """
        if is_device_lost(error):
            raise error
        with_drafts = [chunk for chunk in chunks if chunk.draft]
        if with_drafts:
            # A draft token may be at fault, so these sequences go on without drafts.
            for chunk in with_drafts:
                self._states[chunk.sequence].may_speculate = False
            return False
        if is_out_of_memory(error) and self._backoff.shrink(chunks):
            return False
        if len(chunks) > 1:
            return True
        processor.errors[chunks[0].sequence] = error
        if is_out_of_memory(error):
            self._backoff.restore_batch_size()
        return False

    def _process(
        self, chunks: list[ScheduledChunk], output: ForwardOutput, processor: OutputProcessor
    ) -> None:
        num_valid = processor.process(chunks, output)
        if drafting := [chunk.sequence for chunk in chunks if chunk.draft]:
            self.runner.commit_drafts({sequence.info: num_valid[sequence] for sequence in drafting})
        for chunk in chunks:
            sequence = chunk.sequence
            # A failed sequence's pages may hold NaN, and must not enter the prefix cache.
            if sequence not in processor.errors:
                self.scheduler.cache.record(sequence, num_valid[sequence])
            if chunk.draft:
                num_accepted = max(0, num_valid[sequence] - chunk.start - 1)
                self.stat_logger.drafted(len(chunk.draft), num_accepted)

    def _emit(self, processor: OutputProcessor) -> None:
        now = time.monotonic()
        for state, event in processor.events:
            self._log_token(state, now)
            if event.finish_reason:
                self.stat_logger.finished(event.finish_reason, state.stats(now))
                self._remove(state.sequence, event.finish_reason)
        # Readers wake last, so that they do not compete with this thread for the GIL.
        TokenStreamer.put_many([(state.streamer, event) for state, event in processor.events])
        for state, event in processor.events:
            if event.finish_reason:
                self._inbox.mark_finished(state)
        while processor.errors:
            self._fail(*processor.errors.popitem())

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        state = self._states[sequence]
        self._remove(sequence, "error")
        if not isinstance(error, TokenwellError):
            log.error("A sequence failed", exc_info=error)
            error = GenerationError(f"Generation failed: {summarize_error(error)}")
        # The traceback's frames would keep the step's tensors alive.
        state.streamer.fail(error.with_traceback(None))
        self._inbox.mark_finished(state)

    def _remove(self, sequence: Sequence, outcome: Outcome) -> None:
        self.scheduler.remove(sequence, has_failed=outcome == "error")
        self._release(sequence)
        del self._states[sequence]
        self.stat_logger.ended(outcome)

    def _on_preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.stat_logger.preempted()

    def _release(self, sequence: Sequence) -> None:
        self.runner.forget(sequence.info)
        self._speculator.forget(sequence)

    def _log_first_step(self, state: RequestState) -> None:
        if state.streamer.queued_seconds is not None:
            return
        sequence = state.sequence
        queued_seconds = time.monotonic() - state.submitted_at
        state.streamer.queued_seconds = queued_seconds
        self.stat_logger.started(queued_seconds, len(sequence.tokens), sequence.num_cached or 0)

    def _log_token(self, state: RequestState, now: float) -> None:
        is_first = state.last_token_at is None
        self.stat_logger.token(now - (state.last_token_at or state.submitted_at), is_first)
        if is_first:
            state.first_token_at = now
        state.last_token_at = now
