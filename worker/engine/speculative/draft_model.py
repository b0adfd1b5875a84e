"""A draft model is a small model with the same vocabulary, which proposes draft tokens.

Its KV cache uses the served model's page tables, so it shares prefixes whenever that model does. It
may lag a few tokens behind. If it never computed part of a shared page, its drafts are only worse.

A multi-token prediction (MTP) layer is a draft model too. Its input at a position is made from the
token there and from the hidden state of the position before. That is the served model's state if it
has been computed, and otherwise the layer's own. So a page still depends on no later token.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from worker.engine.batch import Chunk, ForwardBatch, ForwardOutput, Int64Array
from worker.engine.cost_model import CostModel
from worker.engine.runner import Runner
from worker.engine.scheduled_chunk import ScheduledChunk
from worker.sampling.metadata import SamplerOutput, SamplingMetadata, TokenParams
from worker.sampling.params import FloatArray
from worker.sequence import Sequence, SequenceInfo

_MAX_LAG_TOKENS = 12
_GREEDY = SamplingMetadata(TokenParams())


@dataclass(frozen=True)
class LoadedDraftModel:
    """This is what start-up hands to the engine."""

    runner: Runner
    context_length: int
    vocab_size: int  # Both models have this many tokens in common.
    # An MTP layer has this function, which makes its inputs from token ids and hidden states.
    embed: Callable[[Int64Array, FloatArray], FloatArray] | None = None


class DraftModel:
    """A draft model follows each sequence of the served model, and decodes greedily ahead of it."""

    def __init__(self, loaded: LoadedDraftModel) -> None:
        self._loaded = loaded
        self._num_computed: dict[Sequence, int] = {}
        self._costs = CostModel(loaded.runner.traits)
        # For an MTP layer, these are the hidden states that it has yet to use, by their positions.
        self._hidden_states: dict[SequenceInfo, dict[int, FloatArray]] = {}
        self._no_hidden_state: FloatArray | None = None

    @property
    def needs_hidden_states(self) -> bool:
        return self._loaded.embed is not None

    def take_hidden_states(self, batch: ForwardBatch, hidden_states: FloatArray) -> None:
        """Keep the results of a forward. They replace any that an earlier draft left there."""
        if self._no_hidden_state is None:
            self._no_hidden_state = np.zeros_like(hidden_states[0])
        for chunk, first_row in zip(batch.chunks, batch.first_rows, strict=False):
            rows = hidden_states[first_row : first_row + chunk.size]
            by_position = self._hidden_states.setdefault(chunk.sequence, {})
            by_position.update(enumerate(map(np.copy, rows), chunk.start))

    def can_propose(self, sequence: Sequence, count: int) -> bool:
        fits = len(sequence.tokens) + count <= self._loaded.context_length
        return fits and sequence in self._num_computed

    def pass_seconds(self, num_sequences: int) -> float:
        """Estimate one forward pass. An unknown time counts as 0, so that it gets measured."""
        if not self._costs.can_estimate(num_sequences):
            return 0.0
        return self._costs.seconds_for(num_sequences)

    def catch_up(self, chunks: list[ScheduledChunk]) -> None:
        """Compute what the served model just did. A short lag is left for the next proposal."""
        prefills = []
        for chunk in chunks:
            sequence = chunk.sequence
            start = self._num_computed.setdefault(sequence, chunk.start)
            end = min(sequence.num_computed, self._loaded.context_length)
            if end - start > _MAX_LAG_TOKENS:
                tokens = sequence.tokens[start:end]
                prefills.append(self._chunk(sequence, start, tokens, is_decode=False))
                self._num_computed[sequence] = end
        if prefills:
            self._run(prefills)
        for chunk in chunks:
            self._drop_used_hidden_states(chunk.sequence)

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Return up to so many draft tokens for each sequence, which must have pages for them."""
        drafts: dict[Sequence, list[int]] = {}
        chunks: dict[Sequence, Chunk] = {}
        for sequence, count in counts.items():
            if count == 0:
                continue
            # The first pass also computes the tokens by which this model lags.
            start = min(self._num_computed[sequence], len(sequence.tokens) - 1)
            chunks[sequence] = self._chunk(sequence, start, sequence.tokens[start:], is_decode=True)
            self._num_computed[sequence] = len(sequence.tokens)
            drafts[sequence] = []

        while chunks:
            tokens = self._run(list(chunks.values()))
            next_chunks = {}
            for (sequence, chunk), token in zip(chunks.items(), tokens, strict=True):
                if token is None:
                    continue
                drafts[sequence].append(token)
                if len(drafts[sequence]) < counts[sequence]:
                    next_chunks[sequence] = self._chunk(
                        sequence, chunk.end, [token], is_decode=True
                    )
            chunks = next_chunks
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._num_computed.pop(sequence, None)
        self._hidden_states.pop(sequence.info, None)

    def _drop_used_hidden_states(self, sequence: Sequence) -> None:
        by_position = self._hidden_states.get(sequence.info, {})
        first_needed = min(self._num_computed[sequence], sequence.num_computed) - 1
        for position in list(by_position):
            if not first_needed <= position < self._loaded.context_length:
                del by_position[position]

    def _forward(self, batch: ForwardBatch) -> ForwardOutput:
        if self._loaded.embed is None:
            return self._loaded.runner.run(batch)
        # There is no state before a sequence's first token, or before the end of a cached prefix.
        previous = []
        for chunk in batch.chunks:
            by_position = self._hidden_states.get(chunk.sequence, {})
            for position in range(chunk.start, chunk.end):
                state = by_position.get(position - 1, self._no_hidden_state)
                assert state is not None
                previous.append(state)
        input_embeds = self._loaded.embed(batch.token_ids, np.stack(previous))
        batch = replace(batch, input_embeds=input_embeds, return_hidden_states=True)
        output = self._loaded.runner.run(batch)
        assert output.hidden_states is not None
        for chunk, end_row in zip(batch.chunks, batch.first_rows[1:], strict=True):
            if chunk.is_decode:  # The next draft token follows from the layer's own state.
                by_position = self._hidden_states.setdefault(chunk.sequence, {})
                by_position[chunk.end - 1] = output.hidden_states[end_row - 1]
        return output

    def _chunk(self, sequence: Sequence, start: int, tokens: list[int], is_decode: bool) -> Chunk:
        """Return a chunk for this model, in which any token that it lacks is replaced."""
        last_token = self._loaded.vocab_size - 1
        return Chunk(
            sequence.info,
            start,
            token_ids=tuple(min(token, last_token) for token in tokens),
            page_tables=tuple(table[:] for table in sequence.page_tables),
            num_logits=1 if is_decode else 0,
            is_decode=is_decode,
        )

    def _run(self, chunks: list[Chunk]) -> list[int | None]:
        """Return the likeliest token after each decode, or None if the served model lacks it."""
        started = time.perf_counter()
        batch = ForwardBatch(tuple(chunks))
        logits = self._forward(batch).logits
        num_rows = len(batch.logits_rows)
        results = logits.sample(list(range(num_rows)), [_GREEDY] * num_rows)
        self._costs.record(self._costs.work_of(chunks), time.perf_counter() - started)

        tokens: list[int | None] = []
        for result in results:
            if isinstance(result, SamplerOutput) and result.token_id < self._loaded.vocab_size:
                tokens.append(result.token_id)
            else:
                tokens.append(None)
        return tokens
