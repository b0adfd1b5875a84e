"""This module merges, splits and truncates the caches of a model whose cache format is unknown.

Continuous batching needs to move rows between caches, and prefix caching needs to shorten them.
Both need to know each tensor's batch axis and sequence axis, which are inferred from examples.
"""

from dataclasses import dataclass

from torch import Tensor

from worker.model.cache_tree import (
    FlatCache,
    GrowableTensor,
    Leaf,
    LeafPath,
    allocate_zeros,
    map_leaves,
)


class UnknownLayoutError(Exception):
    """The meaning of something in a cache could not be inferred."""


@dataclass(frozen=True)
class _Axes:
    """These are the axes of one tensor that grow with the batch and with the sequence, if any."""

    batch: int | None
    sequence: int | None


@dataclass(frozen=True)
class RowSource:
    """This is a cache from which some rows are to be copied."""

    cache: FlatCache
    kept_rows: list[int]  # These are the indices of the rows to copy.
    num_rows: int  # This is the number of rows in the whole cache.


@dataclass
class _RowRange:
    """This is a range of consecutive rows of a cache."""

    start: int
    count: int


class CacheLayout:
    """A layout says what each tensor and integer in a model's cache depends on."""

    def __init__(
        self, one_row: object, two_rows: object, longer_row: object, lengths: tuple[int, int]
    ) -> None:
        """Infer the layout by comparing the caches of three prefills.

        `one_row` and `two_rows` have the first of the `lengths`, and `longer_row` has the second.
        """
        self._example_lengths = lengths
        self._axes: dict[LeafPath, _Axes] = {}
        # These are the integers that hold the sequence length, and those that hold the batch size.
        self._length_counters: set[LeafPath] = set()
        self._row_counters: set[LeafPath] = set()
        map_leaves(self._classify_leaf, [one_row, two_rows, longer_row])
        if all(axes.batch is None for axes in self._axes.values()):
            raise UnknownLayoutError("no tensor in the cache has a batch axis")

    @property
    def state_paths(self) -> list[LeafPath]:
        """Return the paths of recurrent state: tensors of fixed size that sum up a row's past."""
        paths = []
        for path, axes in self._axes.items():
            if axes.batch is not None and axes.sequence is None:
                paths.append(path)
        return paths

    def can_truncate(self, cache: FlatCache, length: int) -> bool:
        """Return True if a cache of `length` tokens can be truncated to a prefix.

        It must still hold every position, which a sliding window or a recurrent state does not.
        """
        if self.state_paths:
            return False
        for path, axes in self._axes.items():
            if axes.sequence is not None and cache.tensors[path].shape[axes.sequence] != length:
                return False
        return True

    def truncate(self, cache: FlatCache, length: int) -> FlatCache:
        """Return views of a cache's first `length` positions.

        The counters in it are not updated, so the result is only fit to be combined into a cache.
        """
        tensors = dict(cache.tensors)
        for path, tensor in cache.tensors.items():
            axes = self._axes.get(path)
            if axes is not None and axes.sequence is not None:
                tensors[path] = tensor.narrow(axes.sequence, 0, length)
        return FlatCache(cache.structure, tensors)

    def combine(self, sources: list[RowSource], width: int, spare: int | None) -> object:
        """Return one left-padded cache with the last `width` positions of the sources' rows.

        If `spare` is given, that many more positions can be appended in place. The sources lose
        their tensors one by one, so the old and new caches together take little more than one.
        """
        num_rows = sum(len(source.kept_rows) for source in sources)

        def combine_leaf(path: LeafPath, leaf: Leaf) -> Leaf:
            if path in self._length_counters:
                return _counter_like(leaf, width)
            if path in self._row_counters:
                return _counter_like(leaf, num_rows)
            if not isinstance(leaf, Tensor):
                return leaf
            return _combine_tensors(sources, path, self._axes[path], width, spare)

        return sources[0].cache.unflatten(combine_leaf)

    def _classify_leaf(self, path: LeafPath, leaves: list[Leaf]) -> None:
        one_row, two_rows, longer_row = leaves
        if isinstance(one_row, Tensor) and (one_row.dim() or one_row.is_floating_point()):
            assert isinstance(two_rows, Tensor) and isinstance(longer_row, Tensor)
            self._axes[path] = _Axes(
                batch=_differing_axis(one_row, two_rows, path),
                sequence=_differing_axis(one_row, longer_row, path),
            )
        # Anything else is an integer, or a tensor that holds a single integer.
        elif (int(one_row), int(longer_row)) == self._example_lengths:
            self._length_counters.add(path)
        elif (int(one_row), int(two_rows)) == (1, 2):
            self._row_counters.add(path)
        elif int(one_row) == int(two_rows) == int(longer_row):
            self._axes[path] = _Axes(batch=None, sequence=None)
        else:
            raise UnknownLayoutError(f"the cache has a counter of unknown meaning at {path}")


def _differing_axis(first: Tensor, second: Tensor, path: LeafPath) -> int | None:
    """Return the one axis along which two tensors differ in size, or None if there is none."""
    axes = []
    for axis, (first_size, second_size) in enumerate(zip(first.shape, second.shape, strict=True)):
        if first_size != second_size:
            axes.append(axis)
    if len(axes) > 1:
        raise UnknownLayoutError(f"the cache's tensor at {path} grows along several axes")
    return axes[0] if axes else None


def _counter_like(counter: Leaf, value: int) -> Leaf:
    """Return `value` as an integer or as a tensor, whichever the counter is."""
    return counter * 0 + value


def _combine_tensors(
    sources: list[RowSource], path: LeafPath, axes: _Axes, width: int, spare: int | None
) -> Tensor:
    """Take the tensor at `path` out of every source, and return their rows in one new tensor."""
    tensors = [source.cache.tensors.pop(path) for source in sources]
    if axes.batch is None:
        return tensors[0].clone()

    shape = list(tensors[0].shape)
    # A row has several entries along the batch axis if the heads share that axis.
    entries_per_row = shape[axes.batch] // sources[0].num_rows
    shape[axes.batch] = entries_per_row * sum(len(source.kept_rows) for source in sources)
    length = 0
    if axes.sequence is not None:
        # A layer with a sliding window holds fewer than `width` positions.
        length = min(width, max(tensor.shape[axes.sequence] for tensor in tensors))
        shape[axes.sequence] = length + (spare or 0)
    combined = allocate_zeros(tensors[0], shape)

    next_entry = 0
    for source, tensor in zip(sources, tensors, strict=True):
        target = combined
        if axes.sequence is not None:
            # The rows are aligned at their last position.
            num_positions = min(length, tensor.shape[axes.sequence])
            target = combined.narrow(axes.sequence, length - num_positions, num_positions)
            tensor = tensor.narrow(axes.sequence, -num_positions, num_positions)
        for rows in _consecutive_ranges(source.kept_rows):
            num_entries = rows.count * entries_per_row
            entries = tensor.narrow(axes.batch, rows.start * entries_per_row, num_entries)
            target.narrow(axes.batch, next_entry, num_entries).copy_(entries)
            next_entry += num_entries

    if axes.sequence is None or spare is None:
        return combined
    return GrowableTensor.from_buffer(combined, axes.sequence, length)


def _consecutive_ranges(rows: list[int]) -> list[_RowRange]:
    """Group row indices into ranges of consecutive ones, each of which takes only one copy."""
    ranges: list[_RowRange] = []
    for row in rows:
        if ranges and row == ranges[-1].start + ranges[-1].count:
            ranges[-1].count += 1
        else:
            ranges.append(_RowRange(start=row, count=1))
    return ranges
