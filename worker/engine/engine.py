"""The loop on the engine thread. A step is: schedule, run, sample, emit."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from streaming import TokenEvent, TokenStreamer
from worker.engine.batch import Chunk, Runner
from worker.engine.request import Decode, EngineRequest
from worker.engine.request_state import RequestState
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import Sequence
from worker.engine.speculative.draft_model import LoadedDraftModel
from worker.engine.speculative.speculator import Speculator
from worker.engine.stats import EngineStats, Outcome, StatLogger
from worker.engine.step_planner import Pacer
from worker.errors import (
    GenerationError,
    QueueFullError,
    TokenwellError,
    UnavailableError,
    is_device_lost,
    is_out_of_memory,
    summary,
)
from worker.kv_cache.page_pool import PagePool
from worker.options import WorkerOptions
from worker.sampling.metadata import Logits, SamplerOutput, SamplingMetadata
from worker.sampling.params import FloatArray

log = logging.getLogger(__name__)

T = TypeVar("T")
_STEPS_BEFORE_REGROWTH = 64
_SMALLEST_STEP = 16


class Engine:
    """`submit`, `load` and `stop` are for any thread. All else belongs to the one in `run`."""

    def __init__(
        self,
        runner: Runner,
        pages: int,
        decode: Decode,
        options: WorkerOptions,
        small: LoadedDraftModel | None = None,
    ) -> None:
        self.stat_logger = StatLogger()
        self.failure: str | None = None
        self.died = False
        self.runner = runner
        self._decode = decode
        self._options = options
        self._scheduler = Scheduler(
            PagePool(pages),
            runner.traits,
            options.max_batch_size,
            options.max_step_tokens,
            lambda: self.runner,
            self._preempted,
        )
        self._pacer = Pacer(runner.traits, options.max_pause, options.max_batch_size)
        self._speculates = options.speculation and runner.traits.verifies
        self._speculator = Speculator(self._scheduler, self._pacer, small)
        self._live: dict[Sequence, RequestState] = {}
        self._ending: list[RequestState] = []  # out of the batch, but their readers do not know yet
        self._faults: dict[Sequence, Exception] = {}
        self._step_started: float | None = None
        self._calm_steps = 0

        self._mail = threading.Condition()
        self._arrivals: list[RequestState] = []
        self._cancelled: list[Sequence] = []
        self._requests = itertools.count()

    def submit(self, jobs: list[EngineRequest]) -> list[TokenStreamer]:
        """Queue the sequences of one request: all of them, or none."""
        self._require_room(len(jobs))  # before the work of setting them up, and again after
        request = next(self._requests)
        outputs = [RequestState(job, request, self._decode, self._cancel) for job in jobs]
        with self._mail:
            self._require_room(len(jobs))
            self._arrivals += outputs
            self._mail.notify()
        return [output.streamer for output in outputs]

    def stats(self) -> EngineStats:
        scheduler, started = self._scheduler, self._step_started
        return EngineStats(
            running=len(scheduler.running),
            waiting=scheduler.waiting_count + len(self._arrivals),
            cache_usage=scheduler.pool.held / scheduler.pool.size,
            step_seconds=0.0 if started is None else time.monotonic() - started,
            failure=self.failure,
            died=self.died,
        )

    def stop(self, reason: str) -> None:
        """End every stream with an error now, without waiting for the step."""
        with self._mail:
            self.failure = self.failure or reason
            unfinished = [*self._live.copy().values(), *self._ending, *self._arrivals]
            self._mail.notify()
        for output in unfinished:
            output.streamer.fail(UnavailableError(self.failure))

    def run(self) -> None:
        """Step until stopped."""
        try:
            while self._read_mail():
                self._step_started = time.monotonic()
                self._step()
                self._step_started = None
        except BaseException as error:
            log.exception("The engine has died")
            self.died = True
            self.stop(f"The engine has died: {summary(error)}")
        # Streamers outlive the engine, and must not keep the weights.
        del self.runner, self._speculator

    def _require_room(self, count: int) -> None:
        if self.failure:
            raise UnavailableError(self.failure)
        load, limit = self.stats(), self._options.max_queue
        if load.waiting + count > limit + max(0, self._options.max_batch_size - load.running):
            raise QueueFullError.at(limit)

    def _cancel(self, sequence: Sequence) -> None:
        with self._mail:
            self._cancelled.append(sequence)

    def _read_mail(self) -> bool:
        with self._mail:
            self._mail.wait_for(lambda: self._live or self._arrivals or self.failure)
            for output in self._arrivals:
                self._live[output.sequence] = output
                self._scheduler.add(output.sequence)
            cancelled, self._arrivals, self._cancelled = self._cancelled, [], []
        for sequence in cancelled:
            if sequence in self._live:
                self._end(sequence, "cancelled")
        return not self.failure

    def _step(self) -> None:
        chunks = self._scheduler.schedule(self._pacer.allowance)
        # Not beside a prompt, which has a better use for the step's time.
        if self._speculates and chunks and all(chunk.decodes for chunk in chunks):
            outputs = [self._live[chunk.sequence] for chunk in chunks]
            guesses = [self._guarded(output.sequence, output.guesses) or [] for output in outputs]
            chunks = self._speculator.with_drafts(chunks, outputs, guesses)
        for chunk in chunks:
            self._note_start(self._live[chunk.sequence])
        work, started = self._pacer.costs.work(chunks), time.perf_counter()
        events: list[tuple[RequestState, TokenEvent]] = []
        together: list[Chunk] = []
        for together, rows in self._compute(chunks) if chunks else ():
            ends = self._draw(together, rows, events)
            for chunk in together:
                if chunk.sequence not in self._faults:  # only sound pages may be found by others
                    self._scheduler.record(chunk.sequence, ends[chunk.sequence])
                if chunk.draft:
                    accepted = max(0, ends[chunk.sequence] - chunk.start - 1)
                    self.stat_logger.drafted(len(chunk.draft), accepted)
        self._speculator.follow(chunks)
        if together is chunks:  # so nothing was tried twice
            self._pacer.costs.note(work, time.perf_counter() - started)
        self._emit(events)

    def _compute(self, chunks: list[Chunk]) -> Iterator[tuple[list[Chunk], Logits]]:
        """Run the chunks together; if that raises, find out whose fault it is."""
        try:
            rows = self.runner.run(chunks, self._score)
        except Exception as error:
            if is_device_lost(error):
                raise
            if drafted := [chunk for chunk in chunks if chunk.draft]:
                for chunk in drafted:  # the fault may be a guess's, so the step runs again without
                    self._live[chunk.sequence].drafts = False
                return
            if is_out_of_memory(error) and self._shrink(chunks):
                return
            if len(chunks) == 1:
                self._faults[chunks[0].sequence] = error
                if is_out_of_memory(error):  # the fault was its own, not the batch's
                    self._scheduler.max_batch = self._options.max_batch_size
                return
        else:
            self._regrow()
            yield chunks, rows
            return
        for chunk in chunks:
            yield from self._compute([chunk])

    def _draw(
        self, chunks: list[Chunk], rows: Logits, events: list[tuple[RequestState, TokenEvent]]
    ) -> dict[Sequence, int]:
        """Draw each sequence's token, and the next for as long as its draft had guessed right.

        Returns where the positions end whose tokens turned out real.
        """
        ends = {chunk.sequence: chunk.end - len(chunk.draft) for chunk in chunks}
        firsts = itertools.accumulate((chunk.rows for chunk in chunks), initial=0)
        turn = {
            c.sequence: (row, c.draft) for c, row in zip(chunks, firsts, strict=False) if c.rows
        }
        while turn:
            draws = {s: d for s in turn if (d := self._guarded(s, self._live[s].next_draw))}
            results = _drawn(rows, [turn[s][0] for s in draws], list(draws.values()))
            last, turn = turn, {}
            for sequence, drawn in zip(draws, results, strict=True):
                output, (row, draft) = self._live[sequence], last[sequence]
                if isinstance(drawn, Exception) and draft:
                    output.drafts = False  # a guess's NaN can reach the rows before it
                    ends[sequence] = sequence.computed
                elif isinstance(drawn, Exception):
                    self._faults[sequence] = drawn
                elif event := self._guarded(sequence, partial(output.advance, drawn)):
                    events.append((output, event))
                    if draft[:1] == (drawn.token,) and not event.finish_reason:
                        turn[sequence] = row + 1, draft[1:]
                        ends[sequence] += 1
        return ends

    def _shrink(self, chunks: list[Chunk]) -> bool:
        """Halve the step after running out of memory, unless it cannot be any smaller."""
        scheduler, longest = self._scheduler, max(chunk.size for chunk in chunks)
        if self.runner.traits.chunked and _SMALLEST_STEP < longest <= scheduler.step_tokens:
            scheduler.step_tokens = max(_SMALLEST_STEP, longest // 2)
        elif min(len(scheduler.running), scheduler.max_batch) > 1:
            scheduler.max_batch = min(len(scheduler.running), scheduler.max_batch) // 2
        else:
            return False
        self._calm_steps = 0
        log.warning(
            "Out of memory: retrying with at most %d sequences and %d tokens a step",
            scheduler.max_batch,
            scheduler.step_tokens,
        )
        return True

    def _regrow(self) -> None:
        self._calm_steps += 1
        if self._calm_steps % _STEPS_BEFORE_REGROWTH == 0:
            scheduler, options = self._scheduler, self._options
            scheduler.max_batch = min(options.max_batch_size, scheduler.max_batch * 3 // 2 + 1)
            scheduler.step_tokens = min(options.max_step_tokens, scheduler.step_tokens * 2)

    def _score(self, sequence: Sequence, position: int, logits: FloatArray) -> None:
        self._guarded(sequence, partial(self._live[sequence].score_prompt, position, logits))

    def _guarded(self, sequence: Sequence, work: Callable[[], T]) -> T | None:
        """What goes wrong is the fault of this sequence alone."""
        try:
            return None if sequence in self._faults else work()
        except Exception as error:
            self._faults[sequence] = error
            return None

    def _emit(self, events: list[tuple[RequestState, TokenEvent]]) -> None:
        now = time.monotonic()
        for output, event in events:
            previous, output.last_token_at = output.last_token_at, now
            self.stat_logger.token(now - (previous or output.submitted_at), previous is None)
            output.first_token_at = output.first_token_at or now
            if event.finish_reason:
                self.stat_logger.finished(event.finish_reason, output.life(now))
                self._end(output.sequence, event.finish_reason)
        # Readers wake last, so that they do not compete with this thread for the GIL.
        for output, event in events:
            output.streamer.put(event)
        while self._faults:
            sequence, error = self._faults.popitem()
            streamer = self._live[sequence].streamer
            self._end(sequence, "error")
            if not isinstance(error, TokenwellError):
                log.error("A sequence failed", exc_info=error)
                error = GenerationError(f"Generation failed: {summary(error)}")
            streamer.fail(error.with_traceback(None))  # its frames hold the step's tensors
        self._ending = []

    def _note_start(self, output: RequestState) -> None:
        if output.streamer.queued_seconds is None:
            sequence, queued = output.sequence, time.monotonic() - output.submitted_at
            output.streamer.queued_seconds = queued
            self.stat_logger.started(queued, len(sequence.tokens), sequence.reused or 0)

    def _preempted(self, sequence: Sequence) -> None:
        self.runner.forget(sequence)
        self._speculator.forget(sequence)
        self.stat_logger.preempted()

    def _end(self, sequence: Sequence, outcome: Outcome) -> None:
        self._scheduler.remove(sequence)
        self.runner.forget(sequence)
        self._speculator.forget(sequence)
        self._ending.append(self._live[sequence])
        del self._live[sequence]
        self.stat_logger.ended(outcome)


def _drawn(
    rows: Logits, which: list[int], draws: list[SamplingMetadata]
) -> list[SamplerOutput | Exception]:
    """A GPU reports a step's error only here, where the host first waits for it."""
    try:
        return [*rows.draw(which, draws)]
    except Exception as error:
        if is_device_lost(error):
            raise
        return [error] * len(draws)
