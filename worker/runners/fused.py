"""The fused runner computes all chunks of a step in one pass, over a paged KV cache."""

import math
from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from streaming import TokenScore
from worker.engine.batch import Chunk, ForwardBatch, ForwardOutput
from worker.engine.runner import Runner, RunnerTraits
from worker.errors import GenerationError, TokenwellError, is_out_of_memory
from worker.kv_cache.spec import KVCacheLayout
from worker.model.spec import Decoder, MoE, Projection, find_parts
from worker.rope_regime import RopeRegimes
from worker.runners.state_positions import StatePositions
from worker.sampling.cpu import NO_LOGITS
from worker.sampling.metadata import Logits
from worker.sampling.params import PROMPT_LOGPROBS_ROWS, FloatArray
from worker.sampling.prompt_logprobs import PromptScorer
from worker.sequence import SequenceInfo

HiddenT = TypeVar("HiddenT", FloatArray, Tensor)


class Backend(Protocol[HiddenT]):
    """A backend computes the layers, and holds the KV cache's buffers."""

    layout: KVCacheLayout
    # A multiplication in attention costs this many of those in a matmul.
    attention_cost: float

    def hidden_states(self, batch: ForwardBatch) -> HiddenT:
        """Run all the layers and the final norm, and return a row for each token.

        A row is valid only if the batch needs it: for logits, for prompt log-probabilities, or as
        a chunk's last. A chunk with a draft leaves its recurrent state as it is.
        """

    def commit_drafts(self, num_accepted: list[int]) -> None:
        """Advance the state of each chunk that had a draft in the last batch, by so many tokens."""

    def logits(self, hidden: HiddenT) -> Logits:
        """Apply the lm_head to some of those rows."""

    def to_numpy(self, hidden: HiddenT) -> FloatArray:
        """Return a copy of hidden states on the host."""

    def replace_decoder(self, decoder: Decoder) -> None:
        """Go on with the same model under other adapters, and keep the caches as they are."""

    def copy_page(self, source: int, target: int) -> None:
        """Copy one page of every buffer to another."""

    def copy_state(self, source: int, target: int) -> None:
        """Copy one state slot of every recurrent layer to another."""


class FusedRunner(Generic[HiddenT]):
    """The fused runner computes a decoder spec on a backend, in place of the model's own code.

    It applies the lm_head only to the rows whose logits are needed.
    """

    name = "fused"

    def __init__(self, decoder: Decoder, backend: Backend[HiddenT], num_state_slots: int) -> None:
        if not backend.layout.state_bytes:
            num_state_slots = 0  # A draft model gets the capacity of a model that may have states.
        self.backend: Backend[HiddenT] = backend
        self.traits = _traits(decoder, backend.layout, backend.attention_cost, num_state_slots)
        # A draft model's cache uses the same page numbers, so its pages are copied along.
        self.draft_runner: Runner | None = None
        self._adapted = decoder.activate_adapters
        self._state_positions = StatePositions() if num_state_slots else None
        self._draft_chunks: list[Chunk] = []

    def run(self, batch: ForwardBatch) -> ForwardOutput:
        hidden = self._hidden_states(batch)
        prompt_scores = {}
        for chunk, first_row in zip(batch.chunks, batch.first_rows, strict=False):
            end_row = first_row + chunk.size
            if chunk.prompt_logprobs is not None:
                prompt_scores[chunk.sequence] = self._score_prompt(chunk, hidden[first_row:end_row])
            # Sampling notices a NaN in the other chunks. It gets through the causal mask to earlier
            # positions, so none of the chunk's pages may enter the prefix cache.
            if chunk.num_logits == 0 and not math.isfinite(hidden[end_row - 1].max()):
                raise GenerationError("The model produced NaN or infinite values for this prompt.")
        return ForwardOutput(
            self._logits(batch, hidden),
            prompt_scores,
            hidden_states=self.backend.to_numpy(hidden) if batch.return_hidden_states else None,
        )

    def commit_drafts(self, num_valid: Mapping[SequenceInfo, int]) -> None:
        """Advance recurrent states. Pages need nothing, since the next tokens overwrite a draft."""
        if self._state_positions is None:
            return
        chunks = self._draft_chunks
        for chunk in chunks:
            self._state_positions.invalidate(chunk)
        try:
            self.backend.commit_drafts(
                [num_valid[chunk.sequence] - chunk.start for chunk in chunks]
            )
        except Exception as error:
            if is_out_of_memory(error):
                return  # The states are rebuilt before their next use.
            raise
        for chunk in chunks:
            self._state_positions.set(chunk, num_valid[chunk.sequence])

    def lookup_prefix(self, sequence: SequenceInfo, limit: int) -> int:
        """Return 0, since the KV cache manager does this runner's prefix caching."""
        return 0

    def copy_page(self, source: int, target: int) -> None:
        self.backend.copy_page(source, target)
        if self.draft_runner:
            self.draft_runner.copy_page(source, target)

    def copy_state(self, source: int, target: int) -> None:
        assert self._state_positions is not None
        self.backend.copy_state(source, target)
        self._state_positions.copy(source, target)

    def forget(self, sequence: SequenceInfo) -> None:
        """Do nothing, since the manager takes back a sequence's pages and its state slot."""

    def _hidden_states(self, batch: ForwardBatch) -> HiddenT:
        positions = self._state_positions
        if positions is None:
            return self.backend.hidden_states(batch)
        for chunk in batch.chunks:
            for rebuilding_batch in positions.rebuilding_batches(chunk):
                self.backend.hidden_states(rebuilding_batch)
            positions.invalidate(chunk)
        hidden = self.backend.hidden_states(batch)
        for chunk in batch.chunks:
            positions.set(chunk, chunk.start if chunk.has_draft else chunk.end)
        self._draft_chunks = [chunk for chunk in batch.chunks if chunk.has_draft]
        return hidden

    def _logits(self, batch: ForwardBatch, hidden: HiddenT) -> Logits:
        rows = list(batch.logits_rows)
        if not rows:
            return NO_LOGITS
        if len(rows) < batch.num_tokens:
            hidden = hidden[rows]
        with self._adapted(batch.adapters[rows].tolist()):
            return self.backend.logits(hidden)

    def _score_prompt(self, chunk: Chunk, hidden: HiddenT) -> list[TokenScore] | TokenwellError:
        scorer = PromptScorer(chunk.sequence.tokens, chunk.start, chunk.prompt_logprobs or 0)
        with self._adapted([chunk.sequence.adapter]):
            for offset in range(0, chunk.size, PROMPT_LOGPROBS_ROWS):
                logits = self.backend.logits(hidden[offset : offset + PROMPT_LOGPROBS_ROWS])
                scorer.feed(chunk.start + offset, logits.numpy())
        return scorer.result


def _traits(
    decoder: Decoder, layout: KVCacheLayout, attention_cost: float, num_state_slots: int
) -> RunnerTraits:
    rope = RopeRegimes()
    for rotary in decoder.rotaries:
        if rotary.original_context:
            rope = rotary.regimes
            break

    # These count multiplications: for one token, and for one pair of a query and a key.
    matmul_cost = _num_weights(decoder.layers)
    for moe in find_parts(decoder, MoE):
        matmul_cost -= _num_weights(moe.experts[moe.top_k :])
    pair_cost = 1  # This keeps the division below finite for a model without attention.
    for attention in decoder.attentions:
        pair_cost += 2 * attention.heads.num_heads * attention.heads.head_dim
    return RunnerTraits(
        cache_layout=layout,
        rope=rope,
        chunked_prefill=True,
        verifies_drafts=True,
        num_state_slots=num_state_slots,
        double_cost_position=matmul_cost / pair_cost / attention_cost,
        lm_head_cost=_num_weights(decoder.lm_head) / matmul_cost,
    )


def _num_weights(parts: object) -> int:
    projections = find_parts(parts, Projection)
    return sum(projection.in_features * projection.out_features for projection in projections)
