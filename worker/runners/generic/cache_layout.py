"""Joining, splitting and cutting caches of any shape, by learning which axis is which."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from worker.model.cache_tree import CacheParts, Path, Roomy, map_leaves, zeros


class UnknownLayoutError(Exception):
    pass


@dataclass(frozen=True)
class _Axes:
    batch: int | None
    sequence: int | None


@dataclass(frozen=True)
class Source:
    """The rows `keep` of a cache of `rows`."""

    parts: CacheParts
    keep: list[int]
    rows: int


class CacheLayout:
    """Learnt from three prefills: one row, two rows, and one longer row."""

    def __init__(self, one: object, two: object, longer: object, lengths: tuple[int, int]) -> None:
        self._lengths = lengths
        self._axes: dict[Path, _Axes] = {}
        self._length_counters: set[Path] = set()
        self._row_counters: set[Path] = set()
        map_leaves(self._learn, [one, two, longer])
        if not any(axes.batch is not None for axes in self._axes.values()):
            raise UnknownLayoutError("no tensor in the cache has a batch axis")

    @property
    def state(self) -> list[Path]:
        """A row's tensors that do not grow: they sum up its whole past."""
        return [at for at, a in self._axes.items() if a.sequence is None and a.batch is not None]

    def can_cut(self, parts: CacheParts, length: int) -> bool:
        """Whether the cache has every position still, as a window or a state does not."""
        growing = [(at, a.sequence) for at, a in self._axes.items() if a.sequence is not None]
        return not self.state and all(parts.tensors[at].shape[i] == length for at, i in growing)

    def cut(self, parts: CacheParts, length: int) -> CacheParts:
        """Views of the first positions, for `combine`."""
        axes = {at: self._axes[at].sequence for at in parts.tensors if at in self._axes}
        views = {
            at: parts.tensors[at].narrow(i, 0, length) for at, i in axes.items() if i is not None
        }
        return CacheParts(parts.frame, parts.tensors | views)

    def combine(self, sources: list[Source], width: int, spare: int | None) -> object:
        """One cache of the rows' last `width` positions, padded on the left.

        It has room for `spare` more, if that is given. The sources lose their tensors one by one,
        so that the two caches together take little more memory than one.
        """
        rows = sum(len(source.keep) for source in sources)

        def make(path: Path, leaf: Any) -> object:
            if path in self._length_counters or path in self._row_counters:
                return leaf * 0 + (width if path in self._length_counters else rows)
            if not isinstance(leaf, Tensor):
                return leaf
            return _join(self._axes[path], path, sources, width, spare)

        return sources[0].parts.joined(make)

    def _learn(self, path: Path, leaves: list[Any]) -> None:
        one, two, longer = leaves
        if isinstance(one, Tensor) and (one.dim() or one.is_floating_point()):
            batch = _differing_axis(one, two, path)
            self._axes[path] = _Axes(batch, _differing_axis(one, longer, path))
        elif (int(one), int(longer)) == self._lengths:
            self._length_counters.add(path)
        elif (int(one), int(two)) == (1, 2):
            self._row_counters.add(path)
        elif int(one) == int(two) == int(longer):
            self._axes[path] = _Axes(None, None)
        else:
            raise UnknownLayoutError(f"the cache has a counter of unknown meaning at {path}")


def _join(axes: _Axes, path: Path, sources: list[Source], width: int, spare: int | None) -> Tensor:
    tensors = [source.parts.tensors.pop(path) for source in sources]
    batch, sequence, shape = axes.batch, axes.sequence, list(tensors[0].shape)
    if batch is None:
        return tensors[0].clone()
    each = shape[batch] // sources[0].rows  # heads may share the batch axis
    shape[batch] = each * sum(len(source.keep) for source in sources)
    if sequence is not None:
        length = min(width, max(tensor.shape[sequence] for tensor in tensors))
        shape[sequence] = length + (spare or 0)
    joined, row = zeros(tensors[0], shape), 0
    for source, tensor in zip(sources, tensors, strict=True):
        target = joined
        if sequence is not None:
            own = min(length, tensor.shape[sequence])
            target, tensor = (
                joined.narrow(sequence, length - own, own),
                tensor.narrow(sequence, -own, own),
            )
        for first, count in _runs(source.keep):
            rows = tensor.narrow(batch, first * each, count * each)
            target.narrow(batch, row * each, count * each).copy_(rows)
            row += count
    return joined if sequence is None or spare is None else Roomy.within(joined, sequence, length)


def _runs(indices: list[int]) -> list[tuple[int, int]]:
    """Consecutive ones, as their first and their count."""
    starts = [at for at, index in enumerate(indices) if not at or indices[at - 1] != index - 1]
    return [(indices[a], b - a) for a, b in zip(starts, [*starts[1:], len(indices)], strict=True)]


def _differing_axis(a: Tensor, b: Tensor, path: Path) -> int | None:
    axes = [i for i, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)) if m != n]
    if len(axes) > 1:
        raise UnknownLayoutError(f"the cache's tensor at {path} grows along several axes")
    return axes[0] if axes else None
