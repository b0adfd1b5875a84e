"""The generic runner: any causal model, through its own forward."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from worker.engine.job import Logits
from worker.engine.sequence import Sequence
from worker.engine.step import Chunk, Scorer, Traits
from worker.runners.generic.cache_layout import CacheLayout
from worker.runners.generic.model_calls import ModelCalls, Padding

ModuleState = list[tuple[nn.Module, dict[str, Any], dict[str, Any]]]

_CATCH_UP_TOKENS = 32  # few, because the fault may have been a lack of memory


@dataclass(frozen=True)
class Abilities:
    """What the start-up checks found that the model can do."""

    cached: bool = True
    needs_cache_object: bool = False
    chunked: bool = False
    layout: CacheLayout | None = None  # with `padding`, if rows can share a forward
    padding: Padding | None = None


@dataclass(eq=False)
class _Group:
    """Sequences that share one cache, padded on the left. A row that has left is None."""

    rows: list[Sequence | None]
    lengths: list[int]
    ids: Tensor
    cache: Any
    module_state: ModuleState | None = None


class GenericRunner:
    """Prefills run alone. Decodes share one forward, and join and leave it at any step."""

    name = "generic"

    def __init__(
        self, calls: ModelCalls, abilities: Abilities, original_context: int | None
    ) -> None:
        self.traits = Traits(chunked=abilities.chunked, original_context=original_context)
        self._calls = calls
        self._can = abilities
        self._group_of: dict[Sequence, _Group] = {}

    @torch.inference_mode()
    def run(self, chunks: list[Chunk], scorer: Scorer) -> list[Logits]:
        together = [chunk for chunk in chunks if self._can_share(chunk)]
        together = together if len(together) > 1 else []
        logits: dict[Sequence, Tensor] = {}
        try:
            if together:
                logits = self._decode([chunk.sequence for chunk in together])
            for chunk in chunks:
                if chunk.sequence not in logits:
                    logits[chunk.sequence] = self._run_alone(chunk, scorer)
        except BaseException:
            for chunk in chunks:  # a cache may be half updated; these will be computed afresh
                self.forget(chunk.sequence)
            raise
        rows = [logits[chunk.sequence] for chunk in chunks if chunk.samples]
        return list(torch.stack(rows).cpu().numpy()) if rows else []

    def forget(self, sequence: Sequence) -> None:
        if group := self._group_of.pop(sequence, None):
            group.rows[group.rows.index(sequence)] = None

    def _cached_length(self, sequence: Sequence) -> int:
        group = self._group_of.get(sequence)
        return group.lengths[group.rows.index(sequence)] if group else 0

    def _is_long(self, chunk: Chunk) -> bool:
        limit = self.traits.original_context
        return limit is not None and chunk.end > limit

    def _can_share(self, chunk: Chunk) -> bool:
        decodes = chunk.size == 1 and 0 < chunk.start == self._cached_length(chunk.sequence)
        return decodes and bool(self._can.layout) and not chunk.scores and not self._is_long(chunk)

    def _decode(self, sequences: list[Sequence]) -> dict[Sequence, Tensor]:
        group = self._gather(sequences)
        rows = [row for row in group.rows if row is not None]
        newest = [[row.tokens[length]] for row, length in zip(rows, group.lengths, strict=True)]
        group.ids = torch.cat([group.ids, group.ids.new_tensor(newest)], 1)
        group.lengths = [length + 1 for length in group.lengths]
        logits, group.cache = self._calls.step(
            group.ids, 1, group.cache, group.lengths, self._can.padding
        )
        return dict(zip(rows, logits, strict=True))

    def _gather(self, sequences: list[Sequence]) -> _Group:
        """A group of exactly these sequences."""
        wanted = set(sequences)
        sources = dict.fromkeys(self._group_of[sequence] for sequence in sequences)
        parts = [self._narrow(group, wanted) for group in sources]
        group = parts[0]
        if len(parts) > 1:
            assert self._can.layout is not None
            width = max(part.ids.shape[1] for part in parts)
            padded = [nn.functional.pad(p.ids, (width - p.ids.shape[1], 0)) for p in parts]
            group = _Group(
                [row for part in parts for row in part.rows],
                [length for part in parts for length in part.lengths],
                torch.cat(padded),
                self._can.layout.merge([part.cache for part in parts], len(sequences), width),
            )
        self._group_of.update(dict.fromkeys(sequences, group))
        return group

    def _narrow(self, group: _Group, wanted: set[Sequence]) -> _Group:
        """Move the wanted rows into a group of their own, without padding that none needs."""
        keep = [index for index, row in enumerate(group.rows) if row in wanted]
        if len(keep) == len(group.rows):
            return group
        assert self._can.layout is not None
        lengths = [group.lengths[index] for index in keep]
        cache = self._can.layout.select(group.cache, keep, len(group.rows), max(lengths))
        part = _Group(
            [group.rows[i] for i in keep], lengths, group.ids[keep, -max(lengths) :], cache
        )
        group.rows = [None if row in wanted else row for row in group.rows]
        return part

    def _run_alone(self, chunk: Chunk, scorer: Scorer) -> Tensor:
        start = chunk.start if chunk.start == self._cached_length(chunk.sequence) else 0
        for end in self._catch_up(chunk, start):
            self._forward(Chunk(chunk.sequence, start, end), scorer)
            start = end
        return self._forward(Chunk(chunk.sequence, start, chunk.end), scorer)

    def _catch_up(self, chunk: Chunk, start: int) -> range:
        """Where the forwards end that rebuild a cache lost to a fault or to preemption."""
        if not self._can.cached:
            return range(0)
        if self._is_long(chunk):
            # Under dynamic NTK a key depends on the length at which it was made: repeat history.
            prompt = chunk.sequence.prompt_length or chunk.end
            return range(max(prompt, self.traits.original_context or 0, start + 1), chunk.end)
        size = _CATCH_UP_TOKENS
        return range(start + size, chunk.start, size) if self._can.chunked else range(0)

    def _forward(self, chunk: Chunk, scorer: Scorer) -> Tensor:
        sequence, start = chunk.sequence, chunk.start
        ids = torch.tensor([sequence.tokens[: chunk.end]], device=self._calls.device)
        if start and start == self._cached_length(sequence):
            group = self._gather([sequence])
        else:
            self.forget(sequence)
            cache = self._calls.new_cache() if self._can.needs_cache_object else None
            group, start = _Group([sequence], [0], ids, cache), 0

        with self._own_module_state(group) if self._is_long(chunk) else contextlib.nullcontext():
            if chunk.scores:
                slices, cache = self._calls.step_with_all_logits(
                    ids, chunk.end - start, group.cache
                )
                for logits in slices:
                    scorer(sequence, start, logits.cpu().numpy())
                    start += len(logits)
            else:
                logits, cache = self._calls.step(ids, chunk.end - start, group.cache, [chunk.end])
        if self._can.cached and cache is not None:
            group.ids, group.cache, group.lengths = ids, cache, [chunk.end]
            self._group_of[sequence] = group
        return logits[-1]

    @contextlib.contextmanager
    def _own_module_state(self, group: _Group) -> Iterator[None]:
        """Past the original context, rotary modules rewrite their tables. Keep that private."""
        shared = _capture(self._calls.model)
        _restore(group.module_state or [])
        try:
            yield
            group.module_state = _capture(self._calls.model)
        finally:
            _restore(shared)


def _capture(model: nn.Module) -> ModuleState:
    return [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]


def _restore(state: ModuleState) -> None:
    for module, attributes, buffers in state:
        module.__dict__ = {**attributes, "_buffers": dict(buffers)}
