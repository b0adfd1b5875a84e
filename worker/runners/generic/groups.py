"""Which sequences share which cache."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from worker.engine.sequence import Sequence
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.loading.hardware import trim_heap
from worker.model.cache_tree import CacheParts, cloned
from worker.runners.generic.cache_layout import CacheLayout, Source
from worker.runners.generic.module_state import ModuleState


@dataclass(eq=False)
class Group:
    """Sequences that share one cache, padded on the left. A row that has left is None."""

    rows: list[Sequence | None]
    lengths: list[int]
    ids: Tensor
    cache: object
    room: int = 0  # positions that the cache can take in place
    module_state: ModuleState = field(default_factory=ModuleState)


class Groups:
    def __init__(self, layout: CacheLayout | None, in_place: bool) -> None:
        self._layout = layout
        self._in_place = in_place
        self.of: dict[Sequence, Group] = {}

    def length(self, sequence: Sequence) -> int:
        group = self.of.get(sequence)
        return group.lengths[group.rows.index(sequence)] if group else 0

    def is_shared(self, sequence: Sequence) -> bool:
        return sequence in self.of and len(self.of[sequence].rows) > 1

    def drop(self, sequence: Sequence) -> None:
        if group := self.of.pop(sequence, None):
            group.rows[group.rows.index(sequence)] = None

    def gather(self, sequences: list[Sequence], reach: int) -> Group:
        """A group of exactly these sequences, whose longest is to grow to `reach`."""
        wanted = set(sequences)
        old = list(dict.fromkeys(self.of[sequence] for sequence in sequences))
        whole = len(old) == 1 and len(old[0].rows) == len(sequences)
        if whole and (not self._in_place or old[0].room >= reach):
            return old[0]
        keeps = [[i for i, row in enumerate(group.rows) if row in wanted] for group in old]
        places = [(group, i) for group, keep in zip(old, keeps, strict=True) for i in keep]
        rows, lengths = [g.rows[i] for g, i in places], [g.lengths[i] for g, i in places]
        width = max(lengths)
        ids = [functional.pad(g.ids[i], (width - g.ids.shape[1], 0)) for g, i in places]
        sources = []
        for group, keep in zip(old, keeps, strict=True):
            sources.append(Source(CacheParts.of(group.cache), keep, len(group.rows)))
            group.rows = [None if row in wanted else row for row in group.rows]
            group.cache = group.cache if any(group.rows) else None
        group = Group(rows, lengths, torch.stack(ids), None)
        if whole:  # rows that part must not go on sharing it
            group.module_state = old[0].module_state
        self.of.update(dict.fromkeys(sequences, group))
        self._fill(group, sources, reach)
        return group

    def resume(self, sequence: Sequence, parts: CacheParts, ids: Tensor, cut: bool) -> None:
        """Give a sequence a copy of a kept cache, which stands for `ids` once it is cut."""
        group = self.of[sequence] = Group([sequence], [ids.shape[1]], ids, None)
        if self._layout is None:
            group.cache = parts.joined(cloned)
            return
        own = (
            self._layout.cut(parts, ids.shape[1])
            if cut
            else CacheParts(parts.frame, {**parts.tensors})
        )
        self._fill(group, [Source(own, [0], 1)], len(sequence.tokens))

    def copy_of(self, sequence: Sequence) -> CacheParts:
        group = self.of[sequence]
        parts = CacheParts.of(group.cache)
        if self._layout is None:
            return CacheParts.of(parts.joined(cloned))
        source = Source(parts, [group.rows.index(sequence)], len(group.rows))
        return CacheParts.of(self._layout.combine([source], self.length(sequence), None))

    def _fill(self, group: Group, sources: list[Source], reach: int) -> None:
        assert self._layout is not None
        group.room, width = pages_for(reach) * PAGE_SIZE, max(group.lengths)
        trim_heap()
        spare = group.room - width if self._in_place else None
        group.cache = self._layout.combine(sources, width, spare)
