"""The generic runner: any causal model, through its own forward."""

import contextlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from worker.engine.batch import Chunk, RunnerTraits, Scorer
from worker.engine.sequence import Sequence
from worker.errors import is_out_of_memory
from worker.kernels.transfer import upload_ints
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.model.hf_forward import HfForward, Padding
from worker.runners.capacity import Capacity
from worker.runners.generic.cache_layout import CacheLayout
from worker.runners.generic.groups import Group, Groups
from worker.runners.generic.snapshots import SHORTEST, Snapshot, SnapshotCache, common_length
from worker.sampling.cpu import NO_LOGITS
from worker.sampling.gpu import LogitsFactory, on_cpu
from worker.sampling.metadata import Logits

_CATCH_UP_TOKENS = 32  # few, because the fault may have been a lack of memory
# A cache that cannot be cut is copied this far before the prompt's end, since a chat template
# may write the start of a reply in one way, and the same turn of the history in another.
SNAPSHOT_MARGIN = 8
_WORTH_A_COPY = 32  # tokens that a running sequence must share beyond any kept cache
_DECODE_COST = 8  # of a token fed alone, in tokens of a prefill


@dataclass(frozen=True)
class Capabilities:
    """What the start-up checks found that the model can do."""

    cached: bool = True
    needs_cache_object: bool = False
    layout: CacheLayout | None = None
    in_place: bool = False  # it can append to a cache that has room
    padding: Padding | None = None  # if rows can share a forward
    chunked: bool = False  # it can take several tokens after a cache
    reuses: bool = False
    snapshots: bool = False  # its cache forgets positions, so cannot be cut afterwards
    original_context: int | None = None


class GenericRunner:
    """Prefills run alone. Decodes share one forward, and join and leave it at any step."""

    name = "generic"

    def __init__(
        self,
        calls: HfForward,
        abilities: Capabilities,
        capacity: Capacity,
        make_logits: LogitsFactory = on_cpu,
    ) -> None:
        self.traits = RunnerTraits(
            chunked=abilities.chunked,
            reuses=abilities.reuses,
            original_context=abilities.original_context,
        )
        self._calls = calls
        self._can = abilities
        self._make_logits = make_logits
        self._capacity = capacity
        self._groups = Groups(abilities.layout, abilities.in_place)
        self._prefixes = SnapshotCache()
        # The scheduler has sized a sequence's first chunk by these, so they outlive eviction. They
        # take the memory that is reserved for that sequence, which has no cache of its own yet.
        self._promised: dict[Sequence, Snapshot] = {}

    @torch.inference_mode()
    def run(self, chunks: list[Chunk], scorer: Scorer) -> Logits:
        together = [chunk.sequence for chunk in chunks if self._can_share(chunk)]
        together = together if len(together) > 1 else []
        logits: dict[Sequence, Tensor] = {}
        try:
            self._make_room([chunk.sequence for chunk in chunks])
            # In this order, no cache is copied whole, and rows that left go before others come.
            alone = [chunk for chunk in chunks if chunk.sequence not in together]
            for chunk in filter(lambda c: self._groups.is_shared(c.sequence), alone):
                logits[chunk.sequence] = self._run_alone(chunk, scorer)
            if together:
                logits |= self._decode(together)
            for chunk in filter(lambda c: c.sequence not in logits, alone):
                logits[chunk.sequence] = self._run_alone(chunk, scorer)
        except BaseException as error:
            for chunk in chunks:  # a cache may be half updated; these will be computed afresh
                self._groups.drop(chunk.sequence)
            if is_out_of_memory(error):
                self._prefixes.shrink_to(0)
            raise
        rows = [logits[chunk.sequence] for chunk in chunks if chunk.rows]
        return self._make_logits(torch.stack(rows), None) if rows else NO_LOGITS

    @torch.inference_mode()
    def reusable(self, sequence: Sequence, limit: int) -> int:
        length = len(sequence.tokens)
        if self._is_long(length):
            return 0
        prefix, found = self._find_prefix(sequence, limit)
        if running := self._copy_of_running(sequence, limit, found + _WORTH_A_COPY):
            self._promised[sequence] = running
            prefix, found = self._find_prefix(sequence, limit)
        if prefix is None or not (self._can.chunked or (length - found) * _DECODE_COST < length):
            self._promised.pop(sequence, None)
            return 0
        self._promised[sequence] = prefix
        return found

    def copy_page(self, source: int, target: int) -> None:
        raise NotImplementedError("its cache is not in pages")

    @torch.inference_mode()
    def forget(self, sequence: Sequence) -> None:
        self._promised.pop(sequence, None)
        self._keep(sequence)
        self._groups.drop(sequence)

    def _find_prefix(self, sequence: Sequence, limit: int) -> tuple[Snapshot | None, int]:
        return self._prefixes.find(sequence, limit, also=self._promised.values())

    def _copy_of_running(self, sequence: Sequence, limit: int, least: int) -> Snapshot | None:
        """When running sequences fill the cache, theirs are the only copies of a shared prompt."""
        if not self._can.reuses or self._can.snapshots or limit < least:
            return None
        start = sequence.tokens[:least]
        tokens = np.array(sequence.tokens[:limit], np.intp)
        shares = {}
        for other in self._groups.of:
            length = self._groups.length(other)
            has_prompt = length >= (other.prompt_length or 0) and not self._is_long(length)
            if has_prompt and other.salt == sequence.salt and other.tokens[:least] == start:
                shares[other] = common_length(np.array(other.tokens[:length], np.intp), tokens)
        best = max(shares, key=shares.__getitem__, default=None)
        return self._copy(best) if best and shares[best] >= least else None

    def _is_long(self, length: int) -> bool:
        limit = self.traits.original_context
        return limit is not None and length > limit

    def _can_share(self, chunk: Chunk) -> bool:
        decodes = chunk.size == 1 and 0 < chunk.start == self._groups.length(chunk.sequence)
        # A prefill of one token may sit out the next step, and the batch would then be copied.
        alone = not chunk.rows or chunk.scores or self._is_long(chunk.end)
        if self._calls.adapters and chunk.sequence.adapter in self._calls.adapters.alone:
            return False
        return decodes and bool(self._can.padding) and not alone

    def _decode(self, sequences: list[Sequence]) -> dict[Sequence, Tensor]:
        group = self._groups.gather(sequences, 1 + max(map(self._groups.length, sequences)))
        rows = [row for row in group.rows if row is not None]
        newest = [[row.tokens[length]] for row, length in zip(rows, group.lengths, strict=True)]
        group.ids = torch.cat([group.ids, upload_ints(newest, self._calls.device)], 1)
        group.lengths = [length + 1 for length in group.lengths]
        with self._calls.adapted([row.adapter for row in rows]):
            logits, group.cache = self._calls.step(
                group.ids, 1, group.cache, group.lengths, self._can.padding
            )
        return dict(zip(rows, logits, strict=True))

    def _run_alone(self, chunk: Chunk, scorer: Scorer) -> Tensor:
        sequence, start = chunk.sequence, chunk.start
        if start != self._groups.length(sequence):
            start = self._resume(chunk)
        snapshot = (sequence.prompt_length or 0) - SNAPSHOT_MARGIN if self._can.snapshots else 0
        snapshot *= snapshot >= SHORTEST and not self._is_long(len(sequence.tokens))
        while True:
            end = self._forward_end(chunk, start)
            end = snapshot if start < snapshot < end else end
            with self._calls.adapted([sequence.adapter]):
                logits = self._forward(Chunk(sequence, start, end), scorer)
            if end == snapshot or (sequence.awaited and end == sequence.prompt_length):
                self._keep(sequence)
            if (start := end) == chunk.end:
                return logits

    def _resume(self, chunk: Chunk) -> int:
        """Start from the best kept cache: for a new sequence, or one whose own was lost."""
        sequence = chunk.sequence
        self._groups.drop(sequence)
        limit = 0 if self._is_long(len(sequence.tokens)) else chunk.start
        prefix, length = self._find_prefix(sequence, limit)
        self._promised.pop(sequence, None)
        if prefix and (self._can.chunked or length == chunk.start):
            self._groups.resume(
                sequence, prefix.parts, self._ids(sequence, length), prefix.cuttable
            )
        length = self._groups.length(sequence)
        if chunk.start == sequence.reused:  # less, if it had to make way since admission
            sequence.reused = length
        return length

    def _forward_end(self, chunk: Chunk, start: int) -> int:
        """How far one forward from `start` may go."""
        if not self._can.cached:
            return chunk.end
        if self._is_long(chunk.end):
            # Under dynamic NTK a key depends on the length at which it was made: repeat history.
            prompt = chunk.sequence.prompt_length or chunk.end
            return max(prompt, self.traits.original_context or 0, start + 1)
        if not self._can.chunked:
            return start + 1 if start else chunk.end
        most = self._capacity.forward_tokens(chunk.end)
        return min(
            chunk.end, start + (min(most, _CATCH_UP_TOKENS) if start < chunk.start else most)
        )

    def _forward(self, chunk: Chunk, scorer: Scorer) -> Tensor:
        sequence, start = chunk.sequence, chunk.start
        ids = self._ids(sequence, chunk.end)
        if start:
            group = self._groups.gather([sequence], len(sequence.tokens))
        else:
            cache = self._calls.new_cache() if self._can.needs_cache_object else None
            group = Group([sequence], [0], ids, cache)

        private = group.module_state.applied(self._calls.model)
        with private if self._is_long(chunk.end) else contextlib.nullcontext():
            if chunk.scores:
                slices, cache = self._calls.step_with_all_logits(ids, chunk.size, group.cache)
                for logits in slices:
                    scorer(sequence, start, logits.cpu().numpy())
                    start += len(logits)
            else:
                logits, cache = self._calls.step(ids, chunk.size, group.cache, [chunk.end])
        if self._can.cached and cache is not None:
            group.ids, group.cache, group.lengths = ids, cache, [chunk.end]
            self._groups.of[sequence] = group
        return logits[-1]

    def _ids(self, sequence: Sequence, length: int) -> Tensor:
        return upload_ints([sequence.tokens[:length]], self._calls.device)

    def _keep(self, sequence: Sequence) -> None:
        """Copy a sequence's cache for later ones, if the budget has room and it is sound."""
        length = self._groups.length(sequence)
        if not self._can.reuses or length < SHORTEST or self._is_long(length):
            return
        if self._prefixes.find(sequence, length)[1] == length:
            return
        if not self._make_room([], self._capacity.footprint.cache_bytes(1, length)):
            return
        if prefix := self._copy(sequence):
            self._prefixes.add(prefix)

    def _copy(self, sequence: Sequence) -> Snapshot | None:
        """Return a copy of a sequence's cache, unless it holds NaN or there is no memory."""
        try:
            parts = self._groups.copy_of(sequence)
            sound = not any(tensor.sum().isnan() for tensor in parts.tensors.values())
        except Exception as error:
            if is_out_of_memory(error):
                return None
            raise
        if not sound:
            return None
        length = self._groups.length(sequence)
        layout = self._can.layout
        cuttable = layout is not None and layout.can_cut(parts, length)
        return Snapshot(np.array(sequence.tokens[:length], np.intp), sequence.salt, parts, cuttable)

    def _make_room(self, coming: list[Sequence], extra: int = 0) -> bool:
        """Kept caches get what the live ones leave. Rows are padded, and linger after leaving."""
        live = self._groups.of
        rows = sum(len(group.rows) for group in set(live.values())) + len({*coming} - live.keys())
        longest = max(len(sequence.tokens) for sequence in (*live, *coming))
        held = self._capacity.footprint.cache_bytes(rows, pages_for(longest) * PAGE_SIZE)
        left = self._capacity.cache_bytes - held - extra
        if left >= 0 or not extra:
            self._prefixes.shrink_to(left)
        return left >= 0
