"""A synthetic KV cache can have any length, at the cost of about a hundred keys.

The model's code sees tensors of the full length, and makes its masks and RoPE angles for that
length. But the cache holds only a sample of the keys, and a mask that meets it is cut down to the
same sample.

An *edge* is a key at which a mask changes, such as the far end of a sliding window. It is given as
its distance from the end of the sequence. The sample includes the keys around each known edge. So
no window is too long to be seen, and its effect is not diluted by a million other keys.
"""

from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from worker.model.cache_tree import LeafPath, map_leaves
from worker.model.dataflow.operations import tensors_in
from worker.model.spec import UnsupportedError
from worker.model.tracing.noise import noise

aten = torch.ops.aten

_CONCATENATIONS = (aten.cat.default, aten.concatenate.default, aten.concat.default)
_NUM_SAMPLED_KEYS = 109  # This is a prime, so that the axis of keys is not mistaken for another.
_NUM_KEYS_AT_ENDS = 8  # This many keys at each end of the sequence are always sampled.
_GOLDEN_FRACTION = 0.6180339887  # The multiples of this, modulo 1, spread evenly and never repeat.
_MAX_EDGES = 32
_NUM_REMEMBERED_MASKS = 4
_MASK_LIMIT = 1e30  # Masks are clamped to this, so that their differences are finite.
_MASK_ROUNDING = 1e-6  # A smaller relative bend in a mask is only a rounding error.


class SyntheticKVCache:
    """This cache repeats the keys and values of a short prompt, each time with another factor.

    That needs no knowledge of which tensor in the model's cache is which.
    """

    def __init__(self, length: int, num_new: int, known_edges: Collection[int]) -> None:
        """`length` is that of the whole sequence, of which the last `num_new` are not cached."""
        self.length = length
        self.num_new = num_new
        # These are the positions of the sampled keys, including those of the new tokens.
        self.positions = _sample_positions(length, known_edges)
        self.observed_edges: set[int] = set()
        self._num_cached = length - num_new
        self._cached_positions = self.positions[:-num_new]
        self._factors = 1 + 0.5 * noise("past", len(self._cached_positions))
        self._recent_masks: list[Tensor] = []

    @property
    def samples_every_edge(self) -> bool:
        """True if the key at each edge that was observed is in the sample."""
        edge_positions = {self.length - edge for edge in self.observed_edges}
        return edge_positions <= set(self.positions.tolist())

    def sampled_states(self, prompt_states: Tensor, axis: int) -> Tensor:
        """Return the cached keys or values of the sample, made from those of a short prompt."""
        indices = torch.arange(len(self._cached_positions)) % prompt_states.shape[axis]
        repeated = prompt_states.index_select(axis, indices)
        scaled = repeated.movedim(axis, -1) * self._factors.to(prompt_states.dtype)
        return scaled.movedim(-1, axis).contiguous()

    def as_model_cache(
        self, cache: object, num_tokens: int, shorter_cache: object, shorter_num_tokens: int
    ) -> object:
        """Return a copy of a real cache of `num_tokens`, extended to this cache's length.

        A real cache of fewer tokens shows which axes and which counters follow the length.
        """

        def extend(path: LeafPath, leaves: list[Any]) -> object:
            leaf, shorter_leaf = leaves
            if isinstance(leaf, Tensor) and leaf.dim() > 0:
                return self._extend_tensor(leaf, shorter_leaf, num_tokens)
            counts_tokens = leaf == num_tokens and shorter_leaf == shorter_num_tokens
            if counts_tokens:
                return leaf * 0 + self._num_cached  # This keeps an int an int, a tensor a tensor.
            return leaf

        return map_leaves(extend, [cache, shorter_cache])

    def find_edges(self, mask: Tensor, axis: int) -> None:
        """Record the keys at which a mask or a bias is not linear in the key's position.

        ALiBi is linear, so it has no edges. A step in a mask makes two, on neighboring keys.
        """
        if any(mask.is_set_to(recent) for recent in self._recent_masks):
            return
        self._recent_masks = [*self._recent_masks, mask][-_NUM_REMEMBERED_MASKS:]
        num_keys = mask.shape[axis]
        rows = mask.movedim(axis, -1).reshape(-1, num_keys)
        rows = rows.double().clamp(-_MASK_LIMIT, _MASK_LIMIT)
        previous = rows[:, :-2]
        current = rows[:, 1:-1]
        following = rows[:, 2:]
        allowance = _MASK_ROUNDING * (previous.abs() + current.abs() + following.abs())
        second_difference = previous - 2 * current + following
        bends = (second_difference.abs() > allowance).any(0).nonzero().flatten() + 1
        if len(bends) > _MAX_EDGES:
            raise UnsupportedError(f"its attention mask at {self.length} tokens is not supported")
        self.observed_edges.update((num_keys - bends).tolist())

    def _extend_tensor(self, states: Tensor, shorter_states: Tensor, num_tokens: int) -> Tensor:
        for axis, size in enumerate(states.shape):
            if size != shorter_states.shape[axis]:
                sample = self.sampled_states(states, axis)
                return SampledTensor(self, sample, axis, self._cached_positions, self._num_cached)
        return self._extend_static_tensor(states, num_tokens)

    def _extend_static_tensor(self, states: Tensor, num_tokens: int) -> Tensor:
        """Extend a tensor of a preallocated cache, whose axis of keys is filled only at its start.

        A tensor without such an axis is copied as it is.
        """
        for axis, size in enumerate(states.shape):
            if size < self.length:
                continue
            filled, unfilled = states.split([num_tokens, size - num_tokens], axis)
            if filled.select(axis, -1).any() and not unfilled.any():
                new_slots = torch.zeros_like(states.narrow(axis, 0, self.num_new))
                sample = torch.cat([self.sampled_states(filled, axis), new_slots], axis)
                return SampledTensor(self, sample, axis, self.positions, size)
        return states.clone()


def _sample_positions(length: int, edges: Collection[int]) -> Tensor:
    """Return the sorted positions to sample: both ends, the keys around each edge, and others."""
    if length <= _NUM_SAMPLED_KEYS:
        return torch.arange(length)
    positions = set(range(_NUM_KEYS_AT_ENDS))
    positions.update(range(length - _NUM_KEYS_AT_ENDS, length))
    for edge in edges:
        for position in (length - edge - 1, length - edge, length - edge + 1):
            if 0 <= position < length:
                positions.add(position)
    # The other keys are spread so that each order of magnitude of distance gets equally many.
    exponent = 0.0
    while len(positions) < _NUM_SAMPLED_KEYS:
        exponent = (exponent + _GOLDEN_FRACTION) % 1
        positions.add(length - round(length**exponent))
    return torch.tensor(sorted(positions))


class SampledTensor(Tensor):
    """A sampled tensor claims a long axis of keys, but stores only the keys at `positions`.

    An operation on it runs on the sample. The result is again a sampled tensor if it still has an
    axis of keys, as attention scores do.
    """

    cache: SyntheticKVCache
    sample: Tensor
    axis: int
    positions: Tensor

    @staticmethod
    def __new__(
        cls: type[Self],
        cache: SyntheticKVCache,
        sample: Tensor,
        axis: int,
        positions: Tensor,
        num_keys: int,
    ) -> Self:
        shape = list(sample.shape)
        shape[axis] = num_keys
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=sample.dtype)
        tensor.cache = cache
        tensor.sample = sample
        tensor.axis = axis
        tensor.positions = positions
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Sampled({tuple(self.shape)})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        sampled = next(tensor for tensor in tensors if isinstance(tensor, cls))

        # Operations along the axis of keys change which positions the sample stands for.
        if func in _CONCATENATIONS:
            axis = args[1] if len(args) > 1 else 0
            if sampled._is_key_axis(axis):
                return sampled._concatenate_keys(args[0])
        if func is aten.slice.Tensor and sampled._is_key_axis(args[1]):
            return sampled._slice_keys(slice(*args[2:]))
        if func is aten.narrow.default and sampled._is_key_axis(args[1]):
            start, count = args[2:4]
            stop = start + count  # With a negative start, a stop of 0 means the end.
            return sampled._slice_keys(slice(start, stop or None))

        if func is aten.view.default:  # The sample's strides are not those that the code sees.
            func = aten.reshape.default
        sample_args = [sampled._restrict_to_sample(value) for value in args]
        sample_kwargs = {key: sampled._restrict_to_sample(value) for key, value in kwargs.items()}
        result = func(*sample_args, **sample_kwargs)
        return tree_map_only(Tensor, sampled._wrap_result, result)

    def map_sample(self, transform: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function that treats each key alone, and changes only the last axis."""
        sample = transform(self.sample)
        return SampledTensor(self.cache, sample, self.axis, self.positions, self.shape[self.axis])

    def _is_key_axis(self, axis: int) -> bool:
        return axis % self.dim() == self.axis

    def _concatenate_keys(self, tensors: list[Tensor]) -> Tensor:
        """Concatenate along the axis of keys. Every key of a plain tensor joins the sample."""
        samples = []
        positions = []
        num_keys = 0
        for tensor in tensors:
            if tensor.numel() == 0:
                continue
            if isinstance(tensor, SampledTensor):
                samples.append(tensor.sample)
                positions.append(tensor.positions + num_keys)
            else:
                samples.append(tensor)
                positions.append(torch.arange(tensor.shape[self.axis]) + num_keys)
            num_keys += tensor.shape[self.axis]
        sample = torch.cat(samples, self.axis)
        return SampledTensor(self.cache, sample, self.axis, torch.cat(positions), num_keys)

    def _slice_keys(self, keys: slice) -> Tensor:
        """Slice along the axis of keys."""
        num_keys = self.shape[self.axis]
        start, stop, step = keys.indices(num_keys)
        if step != 1:
            raise UnsupportedError("its attention skips keys, which is not supported")
        if start > 0 and stop == num_keys:
            # The code cuts a sliding window out of the cache, which acts like a step in a mask.
            window = num_keys - start
            self.cache.observed_edges.update((window, window + 1))
        first, last = torch.searchsorted(self.positions, torch.tensor([start, stop])).tolist()
        sample = self.sample.narrow(self.axis, first, last - first)
        slice_length = stop - start
        is_fully_sampled = last - first == slice_length
        if slice_length <= self.cache.num_new and is_fully_sampled:
            return sample  # These may be the new tokens' slots, which the code is about to write.
        positions = self.positions[first:last] - start
        return SampledTensor(self.cache, sample, self.axis, positions, slice_length)

    def _restrict_to_sample(self, argument: object) -> object:
        """Return an operation's argument in the form that applies to the sample."""
        if isinstance(argument, SampledTensor):
            return argument.sample
        if isinstance(argument, list | tuple):
            return list(map(self._restrict_list_item, argument))
        num_keys = self.shape[self.axis]
        if not isinstance(argument, Tensor) or num_keys not in argument.shape:
            return argument
        # A plain tensor with an axis of keys is a mask or a bias. The last such axis is taken.
        axis = argument.dim() - 1 - argument.shape[::-1].index(num_keys)
        self.cache.find_edges(argument, axis)
        return argument.index_select(axis, self.positions)

    def _restrict_list_item(self, item: object) -> object:
        """Restrict an item of a list argument, which may be a shape with the number of keys."""
        if isinstance(item, int) and item == self.shape[self.axis]:
            return len(self.positions)
        return self._restrict_to_sample(item)

    def _wrap_result(self, result: Tensor) -> Tensor:
        """Return a result that was computed on the sample, at the size that the code expects."""
        key_axes = [axis for axis, size in enumerate(result.shape) if size == len(self.positions)]
        if not key_axes:  # The operation has summed over the keys.
            return result
        axis = self.axis if self.axis in key_axes else key_axes[-1]
        return SampledTensor(self.cache, result, axis, self.positions, self.shape[self.axis])
