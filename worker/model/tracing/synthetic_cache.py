"""A synthetic KV cache of any length, at the cost of about a hundred keys.

The model's code sees tensors of the full length, and makes its masks and angles for that length.
But the cache holds only a sample of the keys, and a mask that meets it is cut to the same sample.
The sample includes each key at which a mask changes, so no window is too long to be seen, and its
edge is not diluted by a million other keys.
"""

from collections.abc import Collection
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from worker.model.cache_tree import Path, map_leaves
from worker.model.dataflow.operations import tensors_in
from worker.model.spec import UnsupportedError
from worker.model.tracing.noise import noise

aten = torch.ops.aten

_CONCATENATIONS = (aten.cat.default, aten.concatenate.default, aten.concat.default)
_SAMPLE = 109  # keys; a prime, so that its axis is not taken for another
_ENDS = 8  # keys at each end that are always in the sample
_MOST_EDGES = 32
_ROUNDING = 1e-6


class SyntheticPast:
    """Repeats the keys and values of a short prompt, each time with another factor.

    That needs no knowledge of which tensor in the cache is which.
    """

    def __init__(self, length: int, new: int, edges: Collection[int]) -> None:
        """`length` includes the `new` tokens. `edges` count back from the end."""
        self.length = length
        self.new = new
        self.keys = _sample(length, edges)
        self.edges: set[int] = set()  # those at which a mask was seen to change
        self._old = self.keys[:-new]
        self._factors = 1 + 0.5 * noise("past", len(self._old))
        self._masks: list[Tensor] = []

    @property
    def has_every_edge(self) -> bool:
        return {self.length - edge for edge in self.edges} <= set(self.keys.tolist())

    def values(self, short: Tensor, axis: int) -> Tensor:
        """The sampled keys or values before the new tokens."""
        rows = short.index_select(axis, torch.arange(len(self._old)) % short.shape[axis])
        scaled = rows.movedim(axis, -1) * self._factors.to(short.dtype)
        return scaled.movedim(-1, axis).contiguous()

    def as_cache(self, cache: object, shorter: object, lengths: tuple[int, int]) -> object:
        """Lengthen a real cache. A shorter one, of the same tokens, shows which axes are keys."""
        tokens, fewer = lengths

        def lengthen(_: Path, leaves: list[Any]) -> object:
            leaf, other = leaves
            if not isinstance(leaf, Tensor) or not leaf.dim():
                counts_tokens = leaf == tokens and other == fewer
                return leaf * 0 + self.length - self.new if counts_tokens else leaf
            for axis, size in enumerate(leaf.shape):
                if size != other.shape[axis]:
                    values = self.values(leaf, axis)
                    return _Sampled(self, values, axis, self._old, self.length - self.new)
            return self._in_static_cache(leaf, tokens)

        return map_leaves(lengthen, [cache, shorter])

    def _in_static_cache(self, leaf: Tensor, tokens: int) -> Tensor:
        """A cache that is allocated once has an axis along which only the first keys are filled."""
        for axis, size in enumerate(leaf.shape):
            if size < self.length:
                continue
            filled, rest = leaf.split([tokens, size - tokens], axis)
            if filled.select(axis, -1).any() and not rest.any():
                room = torch.zeros_like(leaf.narrow(axis, 0, self.new))
                values = torch.cat([self.values(filled, axis), room], axis)
                return _Sampled(self, values, axis, self.keys, size)
        return leaf.clone()

    def note_mask(self, mask: Tensor, axis: int) -> None:
        """Find where a mask or a bias is not linear in the key's position."""
        if any(mask.is_set_to(earlier) for earlier in self._masks):
            return
        self._masks = [*self._masks[-3:], mask]
        rows = mask.movedim(axis, -1).reshape(-1, mask.shape[axis]).double().clamp(-1e30, 1e30)
        before, here, after = rows[:, :-2], rows[:, 1:-1], rows[:, 2:]
        allowed = _ROUNDING * (before.abs() + here.abs() + after.abs())
        bends = ((before - 2 * here + after).abs() > allowed).any(0).nonzero().flatten() + 1
        if len(bends) > _MOST_EDGES:
            raise UnsupportedError(f"it has no part for its attention mask at {self.length} tokens")
        self.edges.update((mask.shape[axis] - bends).tolist())


def _sample(length: int, edges: Collection[int]) -> Tensor:
    if length <= _SAMPLE:
        return torch.arange(length)
    near_edges = [length - edge + step for edge in edges for step in (-1, 0, 1)]
    keys = {*range(_ENDS), *range(length - _ENDS, length), *near_edges}
    keys = {key for key in keys if 0 <= key < length}
    fraction = 0.0
    while len(keys) < _SAMPLE:
        fraction = (fraction + 0.6180339887) % 1
        keys.add(length - round(length**fraction))  # as many at each order of distance
    return torch.tensor(sorted(keys))


class _Sampled(Tensor):
    """Has a long axis of keys, of which only those at `keys` have values."""

    past: SyntheticPast
    sample: Tensor
    axis: int
    keys: Tensor

    @staticmethod
    def __new__(
        cls: type[Self], past: SyntheticPast, sample: Tensor, axis: int, keys: Tensor, size: int
    ) -> Self:
        shape = list(sample.shape)
        shape[axis] = size
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=sample.dtype)
        tensor.past, tensor.sample, tensor.axis, tensor.keys = past, sample, axis, keys
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Sampled({tuple(self.shape)})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next(t for t in tensors_in([*args, *kwargs.values()]) if isinstance(t, cls))
        if func in _CONCATENATIONS and (*args, 0)[1] % first.dim() == first.axis:
            return first._concatenate([part for part in args[0] if part.numel()])
        if func is aten.slice.Tensor and args[1] % first.dim() == first.axis:
            return first._slice(slice(*args[2:]))
        if func is aten.narrow.default and args[1] % first.dim() == first.axis:
            return first._slice(slice(args[2], args[2] + args[3] or None))
        if func is aten.view.default:  # the sample's strides are not those that the code sees
            func = aten.reshape.default
        args = [first._cut(value) for value in args]
        kwargs = {name: first._cut(value) for name, value in kwargs.items()}
        return tree_map_only(Tensor, first._wrap, func(*args, **kwargs))

    def _concatenate(self, parts: list[Tensor]) -> Tensor:
        samples, keys, size = [], [], 0
        for part in parts:
            if isinstance(part, _Sampled):
                samples.append(part.sample)
                keys.append(part.keys + size)
            else:
                samples.append(part)
                keys.append(torch.arange(part.shape[self.axis]) + size)
            size += part.shape[self.axis]
        return _Sampled(self.past, torch.cat(samples, self.axis), self.axis, torch.cat(keys), size)

    def _slice(self, part: slice) -> Tensor:
        size = self.shape[self.axis]
        start, stop, step = part.indices(size)
        if step != 1:
            raise UnsupportedError("it has no part for attention that skips keys")
        if start and stop == size:  # a window that is cut from the cache
            self.past.edges.update((size - start, size - start + 1))
        first, last = torch.searchsorted(self.keys, torch.tensor([start, stop])).tolist()
        sample = self.sample.narrow(self.axis, first, last - first)
        if stop - start <= self.past.new and last - first == stop - start:
            return sample
        return _Sampled(self.past, sample, self.axis, self.keys[first:last] - start, stop - start)

    def _cut(self, value: object) -> object:
        """An argument of an operation, as it applies to the sample."""
        size = self.shape[self.axis]
        if isinstance(value, _Sampled):
            return value.sample
        if isinstance(value, list | tuple):
            return [len(self.keys) if _is_size(item, size) else self._cut(item) for item in value]
        if not isinstance(value, Tensor) or size not in value.shape:
            return value
        axis = value.dim() - 1 - value.shape[::-1].index(size)
        self.past.note_mask(value, axis)
        return value.index_select(axis, self.keys)

    def _wrap(self, result: Tensor) -> Tensor:
        axes = [axis for axis, size in enumerate(result.shape) if size == len(self.keys)]
        if not axes:  # the keys have been summed over
            return result
        axis = self.axis if self.axis in axes else axes[-1]
        return _Sampled(self.past, result, axis, self.keys, self.shape[self.axis])


def _is_size(item: object, size: int) -> bool:
    return isinstance(item, int) and item == size
