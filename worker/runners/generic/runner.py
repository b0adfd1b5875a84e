"""The generic runner does continuous batching over the model's own forward and cache."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from streaming import TokenScore
from worker.engine.batch import Chunk, ForwardBatch, ForwardOutput
from worker.engine.runner import RunnerTraits
from worker.errors import TokenwellError, is_out_of_memory
from worker.kernels.transfer import upload_ints
from worker.model.hf_forward import HfForward
from worker.runners.capacity import Capacity
from worker.runners.generic.capabilities import Capabilities
from worker.runners.generic.live_caches import LiveCaches, PaddedBatch
from worker.runners.generic.prefix_cache import PrefixCache
from worker.sampling.cpu import NO_LOGITS
from worker.sampling.gpu import LogitsFactory, make_cpu_logits
from worker.sampling.prompt_logprobs import PromptScorer
from worker.sequence import SequenceInfo

# A lost cache is recomputed this many tokens at a time, since the cause may be a lack of memory.
_RECOMPUTE_TOKENS = 32


class _StepResults:
    """This collects what the forwards of one step produce."""

    def __init__(self) -> None:
        self.logits: dict[SequenceInfo, Tensor] = {}  # Each has a row for each wanted position.
        self.prompt_scores: dict[SequenceInfo, list[TokenScore] | TokenwellError] = {}
        self.resumed_from: dict[SequenceInfo, int] = {}


class GenericRunner:
    """The generic runner calls the model's own forward.

    Each prefill runs alone. Decodes share one forward, which they join and leave at any step.
    """

    name = "generic"

    def __init__(
        self,
        forward: HfForward,
        capabilities: Capabilities,
        capacity: Capacity,
        make_logits: LogitsFactory = make_cpu_logits,
    ) -> None:
        self.traits = RunnerTraits(
            rope=capabilities.rope,
            chunked_prefill=capabilities.chunked_prefill,
            has_own_prefix_cache=capabilities.reuses_prefixes,
        )
        self.forward = forward
        self.capacity = capacity
        self.live = LiveCaches(capabilities.layout, capabilities.grows_in_place)
        self.prefix_cache = PrefixCache(self.live, capabilities, capacity)
        self._capabilities = capabilities
        self._make_logits = make_logits

    @torch.inference_mode()
    def run(self, batch: ForwardBatch) -> ForwardOutput:
        if batch.input_embeds is not None or batch.return_hidden_states:
            raise NotImplementedError(
                "the generic runner takes only token ids and gives only logits"
            )
        results = _StepResults()
        try:
            self._run_chunks(batch.chunks, results)
        except BaseException as error:
            # A cache may be half updated, so these sequences will be computed afresh.
            for chunk in batch.chunks:
                self.live.drop(chunk.sequence)
            if is_out_of_memory(error):
                self.prefix_cache.snapshots.shrink_to(0)
            raise
        rows = [results.logits[chunk.sequence] for chunk in batch.chunks if chunk.num_logits]
        logits = self._make_logits(torch.cat(rows), None) if rows else NO_LOGITS
        return ForwardOutput(logits, results.prompt_scores, results.resumed_from)

    @torch.inference_mode()
    def lookup_prefix(self, sequence: SequenceInfo, limit: int) -> int:
        return self.prefix_cache.lookup(sequence, limit)

    def commit_drafts(self, num_valid: Mapping[SequenceInfo, int]) -> None:
        raise NotImplementedError("the generic runner verifies no drafts")

    def copy_state(self, source: int, target: int) -> None:
        raise NotImplementedError("the generic runner has no state slots")

    def copy_page(self, source: int, target: int) -> None:
        raise NotImplementedError("the generic runner's cache is not paged")

    @torch.inference_mode()
    def forget(self, sequence: SequenceInfo) -> None:
        self.prefix_cache.unpin(sequence)
        self.prefix_cache.save(sequence)
        self.live.drop(sequence)

    def _run_chunks(self, chunks: tuple[Chunk, ...], results: _StepResults) -> None:
        self.prefix_cache.make_room_for([chunk.sequence for chunk in chunks])
        batched = [chunk.sequence for chunk in chunks if self._can_batch(chunk)]
        if len(batched) < 2:
            batched = []
        alone = [chunk for chunk in chunks if chunk.sequence not in batched]

        # Rows leave a batch before others join it. In this order no cache is copied whole.
        for chunk in alone:
            if self.live.is_shared(chunk.sequence):
                self._run_alone(chunk, results)
        if batched:
            self._decode_together(batched, results)
        for chunk in alone:
            if chunk.sequence not in results.logits:
                self._run_alone(chunk, results)

    def _can_batch(self, chunk: Chunk) -> bool:
        """Return True if the chunk is a decode that can share a forward with others."""
        if self._capabilities.padding is None:
            return False
        if chunk.size != 1 or chunk.start == 0 or chunk.start != self.live.length(chunk.sequence):
            return False
        # A one-token chunk of a prefill may sit out the next step, which would copy the batch.
        if chunk.num_logits == 0 or chunk.prompt_logprobs is not None:
            return False
        if self._capabilities.rope.is_long(chunk.end):
            return False
        adapters = self.forward.adapters
        return not (adapters and chunk.sequence.adapter in adapters.unbatchable_ids)

    def _decode_together(self, sequences: list[SequenceInfo], results: _StepResults) -> None:
        longest = max(self.live.length(sequence) for sequence in sequences)
        batch = self.live.gather(sequences, min_capacity=longest + 1)
        rows = [row for row in batch.rows if row is not None]
        new_ids = [[row.tokens[length]] for row, length in zip(rows, batch.lengths, strict=True)]
        batch.input_ids = torch.cat([batch.input_ids, upload_ints(new_ids, self.forward.device)], 1)
        batch.lengths = [length + 1 for length in batch.lengths]
        with self.forward.activate_adapters([row.adapter for row in rows]):
            logits, batch.cache = self.forward.step(
                batch.input_ids, 1, batch.cache, batch.lengths, self._capabilities.padding
            )
        results.logits.update(zip(rows, logits.split(1), strict=True))

    def _run_alone(self, chunk: Chunk, results: _StepResults) -> None:
        """Compute one chunk, in as many forwards as it takes."""
        sequence = chunk.sequence
        start = chunk.start
        if start != self.live.length(sequence):
            start = self._resume(chunk)
            results.resumed_from[sequence] = start

        collector = _LogitsCollector(chunk)
        snapshot_position = self.prefix_cache.early_snapshot_position(sequence)
        while start < chunk.end:
            end = self._forward_end(chunk, start)
            if snapshot_position is not None and start < snapshot_position < end:
                end = snapshot_position
            with self.forward.activate_adapters([sequence.adapter]):
                self._forward_once(sequence, start, end, collector)
            if end == snapshot_position or (chunk.is_awaited and end == sequence.prompt_length):
                self.prefix_cache.save(sequence)
            start = end
        results.logits[sequence] = collector.last_rows
        if collector.scorer is not None:
            results.prompt_scores[sequence] = collector.scorer.result

    def _resume(self, chunk: Chunk) -> int:
        """Restore the best snapshot for a sequence that is new or has lost its cache.

        Return the position from which it has to be computed.
        """
        sequence = chunk.sequence
        self.live.drop(sequence)
        hit = self.prefix_cache.take(sequence, limit=chunk.start)
        if hit is None or not (self._capabilities.chunked_prefill or hit.length == chunk.start):
            return 0
        self.live.restore(sequence, hit.snapshot, self._input_ids(sequence, hit.length))
        return hit.length

    def _forward_end(self, chunk: Chunk, start: int) -> int:
        """Return how far one forward from `start` may go."""
        capabilities = self._capabilities
        if not capabilities.uses_cache:
            return chunk.end
        if capabilities.rope.is_long(chunk.end):
            # Under dynamic NTK a key depends on the length at which it was computed. So this does
            # what `generate` does: the prompt in one forward, and then a token at a time.
            prompt_length = chunk.sequence.prompt_length or chunk.end
            return max(prompt_length, capabilities.rope.original_context or 0, start + 1)
        if not capabilities.chunked_prefill:
            return chunk.end if start == 0 else start + 1
        max_tokens = self.capacity.max_forward_tokens(chunk.end)
        if start < chunk.start:
            max_tokens = min(max_tokens, _RECOMPUTE_TOKENS)
        return min(chunk.end, start + max_tokens)

    def _forward_once(
        self, sequence: SequenceInfo, start: int, end: int, collector: "_LogitsCollector"
    ) -> None:
        input_ids = self._input_ids(sequence, end)
        if start > 0:
            batch = self.live.gather([sequence], min_capacity=len(sequence.tokens))
        else:
            empty = self.forward.new_cache() if self._capabilities.needs_cache_object else None
            batch = PaddedBatch([sequence], [0], input_ids, empty)

        own_rope_tables: AbstractContextManager[None] = nullcontext()
        if self._capabilities.rope.is_long(end):
            own_rope_tables = batch.module_state.swap_in(self.forward.model)
        with own_rope_tables:
            if collector.needs_every_position:
                slices, cache = self.forward.step_with_all_logits(
                    input_ids, end - start, batch.cache
                )
                for logits in slices:
                    collector.add(start, logits)
                    start += len(logits)
            else:
                logits, cache = self.forward.step(input_ids, end - start, batch.cache, [end])
                collector.add(end - 1, logits)

        if self._capabilities.uses_cache and cache is not None:
            batch.input_ids = input_ids
            batch.cache = cache
            batch.lengths = [end]
            self.live.batches[sequence] = batch

    def _input_ids(self, sequence: SequenceInfo, length: int) -> Tensor:
        return upload_ints([sequence.tokens[:length]], self.forward.device)


class _LogitsCollector:
    """A collector takes a chunk's logits, scores the prompt, and keeps the last rows."""

    def __init__(self, chunk: Chunk) -> None:
        self.scorer = None
        if chunk.prompt_logprobs is not None:
            self.scorer = PromptScorer(chunk.sequence.tokens, chunk.start, chunk.prompt_logprobs)
        self.needs_every_position = self.scorer is not None or chunk.num_logits > 1
        self._first_wanted = chunk.end - max(1, chunk.num_logits)
        self._rows: list[Tensor] = []

    @property
    def last_rows(self) -> Tensor:
        return torch.cat(self._rows)

    def add(self, first_position: int, logits: Tensor) -> None:
        if self.scorer is not None:
            self.scorer.feed(first_position, logits.cpu().numpy())
        num_unwanted = max(0, self._first_wanted - first_position)
        if num_unwanted < len(logits):
            self._rows.append(logits[num_unwanted:])
