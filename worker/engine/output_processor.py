"""The output processor samples tokens from a forward's logits, and verifies drafts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from streaming import TokenEvent
from worker.engine.batch import ForwardOutput
from worker.engine.request_state import RequestState
from worker.engine.scheduled_chunk import ScheduledChunk
from worker.errors import is_device_lost
from worker.sampling.metadata import Logits, SamplerOutput, SamplingMetadata
from worker.sequence import Sequence

T = TypeVar("T")


@dataclass(slots=True)
class _Cursor:
    """A cursor walks along one chunk's rows of logits, for as long as its draft is accepted."""

    state: RequestState
    row: int
    draft: tuple[int, ...]  # These draft tokens have not been verified yet.


class OutputProcessor:
    """An output processor turns one step's logits into token events, or into errors."""

    def __init__(self, states: Mapping[Sequence, RequestState]) -> None:
        self.events: list[tuple[RequestState, TokenEvent]] = []
        self.errors: dict[Sequence, Exception] = {}
        self._states = states

    def isolated(self, sequence: Sequence, action: Callable[[], T]) -> T | None:
        """Return the action's result. If it raises, only this sequence fails."""
        if sequence in self.errors:
            return None
        try:
            return action()
        except Exception as error:
            self.errors[sequence] = error
            return None

    def process(self, chunks: list[ScheduledChunk], output: ForwardOutput) -> dict[Sequence, int]:
        """Sample each sequence's next token, and one more after each accepted draft token.

        Return how many of each sequence's positions now have a valid KV cache.
        """
        num_valid = {}
        cursors = []
        row = 0
        for chunk in chunks:
            self._take_prefill_results(chunk, output)
            num_valid[chunk.sequence] = chunk.end - len(chunk.draft)
            if chunk.num_logits:
                cursors.append(_Cursor(self._states[chunk.sequence], row, chunk.draft))
                row += chunk.num_logits
        while cursors:
            cursors = self._sample_round(cursors, output.logits, num_valid)
        return num_valid

    def _take_prefill_results(self, chunk: ScheduledChunk, output: ForwardOutput) -> None:
        sequence = chunk.sequence
        resumed_from = output.resumed_from.get(sequence.info)
        if resumed_from is not None and chunk.start == sequence.num_cached:
            # The prefix that was counted as cached may have been evicted since.
            sequence.num_cached = resumed_from
        scores = output.prompt_scores.get(sequence.info)
        if isinstance(scores, Exception):
            self.errors[sequence] = scores
        elif scores is not None:
            self._states[sequence].add_prompt_scores(chunk.start, scores)

    def _sample_round(
        self, cursors: list[_Cursor], logits: Logits, num_valid: dict[Sequence, int]
    ) -> list[_Cursor]:
        """Sample one token at each cursor, and return the cursors that go on to their next row."""
        sampling = []
        metadata = []
        for cursor in cursors:
            wanted = self.isolated(cursor.state.sequence, cursor.state.sampling_metadata)
            if wanted is not None:
                sampling.append(cursor)
                metadata.append(wanted)
        results = _sample(logits, [cursor.row for cursor in sampling], metadata)

        continuing = []
        for cursor, result in zip(sampling, results, strict=True):
            state = cursor.state
            sequence = state.sequence
            if isinstance(result, Exception):
                if cursor.draft:
                    # A draft token's NaN can reach earlier rows, so they are computed again.
                    state.may_speculate = False
                    num_valid[sequence] = sequence.num_computed
                else:
                    self.errors[sequence] = result
                continue
            event = self.isolated(sequence, partial(state.append, result))
            if event is None:
                continue
            self.events.append((state, event))
            is_accepted = bool(cursor.draft) and cursor.draft[0] == result.token_id
            if is_accepted and not event.finish_reason:
                num_valid[sequence] += 1
                continuing.append(_Cursor(state, cursor.row + 1, cursor.draft[1:]))
        return continuing


def _sample(
    logits: Logits, rows: list[int], metadata: list[SamplingMetadata]
) -> list[SamplerOutput | Exception]:
    """Sample these rows. A GPU reports a step's error only here, where the host first waits."""
    try:
        return [*logits.sample(rows, metadata)]
    except Exception as error:
        if is_device_lost(error):
            raise
        return [error] * len(rows)
