"""Each layer declares what it caches in a `CacheSpec`. The layout packs the specs into one pool.

As in vLLM's hybrid allocator, the layers are divided into KV cache groups of equal size. All layers
of a group keep the same positions, so a sequence has one page table for each group. The groups take
their pages from one pool and share their buffers: buffer j serves the j-th layer of every group,
and a page belongs to one group at a time. Memory that a sliding window leaves behind can therefore
go to any layer.

For example, with four window layers W and two full-attention layers F:

                 buffer 0   buffer 1
    group 0         W0         W1
    group 1         W2         W3
    group 2         F0         F1

A buffer is as wide as the widest layer. Narrower layers lie side by side in it, as Gemma 4's do.

Recurrent layers take no pages. A sequence has one state slot, which holds the states of them all.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Literal, NamedTuple

from worker.kv_cache.page_pool import PAGE_SIZE, pages_for

CacheDtype = Literal["float32", "float16", "bfloat16", "int8"]
_DTYPE_BYTES: dict[CacheDtype, int] = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}

# Each group costs some bookkeeping in every step.
_MAX_GROUPS = 12
# A group with too few layers wastes the rest of its pages. At most this share may be wasted.
_MAX_PADDING = 0.15


@dataclass(frozen=True)
class BufferSpec:
    """This describes the keys and values that one layer stores for each token."""

    num_kv_heads: int
    head_dim: int  # A head's row has this many elements, with any padding and int8's scales.
    dtype: CacheDtype
    device: str = "cpu"
    has_values: bool = True  # Latent attention stores only one vector, which serves as both.

    @property
    def width(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def bytes_per_token(self) -> int:
        num_vectors = 2 if self.has_values else 1
        return num_vectors * self.width * _DTYPE_BYTES[self.dtype]

    def divides(self, wider: "BufferSpec") -> bool:
        """Return True if a whole number of layers of this shape fills the wider buffer."""
        is_alike = replace(wider, num_kv_heads=self.num_kv_heads, head_dim=self.head_dim) == self
        return is_alike and wider.width % self.width == 0


@dataclass(frozen=True)
class FullAttentionSpec:
    """The layer keeps the keys and values of every position."""

    buffer: BufferSpec


@dataclass(frozen=True)
class SlidingWindowSpec:
    """The layer keeps only the last `window` positions, the query's own included."""

    buffer: BufferSpec
    window: int


@dataclass(frozen=True)
class SharedCacheSpec:
    """The layer keeps nothing, and reads the keys and values of an earlier layer."""

    source_layer: int


@dataclass(frozen=True)
class RecurrentSpec:
    """The layer keeps a state of so many float32 numbers, however long the sequence is."""

    state_size: int


_PagedSpec = FullAttentionSpec | SlidingWindowSpec
# A layer that has no mixer has None.
CacheSpec = _PagedSpec | SharedCacheSpec | RecurrentSpec | None


@dataclass(frozen=True)
class CacheGroup:
    """A group is a set of layers that keep the same positions and share a page table."""

    window: int | None = None  # None means full attention.
    max_step_tokens: int = 0  # A window needs room for this many new positions as well.

    def first_page(self, position: int) -> int:
        """Return the index of the earliest page that a query at this position reads."""
        if self.window is None:
            return 0
        return max(0, position - self.window + 1) // PAGE_SIZE

    def page_range(self, num_computed: int, num_tokens: int) -> range:
        """Return the indices of the pages that a running sequence holds in this group.

        Under full attention, that is the whole sequence. Under a sliding window it is the window
        and room for one step, so that a long prompt's need does not grow during its prefill.
        """
        end = pages_for(num_tokens)
        if self.window is None:
            return range(end)
        first = self.first_page(num_computed)
        # A window may start in the middle of a page, which costs one page more. Another lets the
        # prefix cache fill a partial page between the allocation and the step.
        most_pages = pages_for(self.window - 1 + self.max_step_tokens) + 2
        return range(first, min(end, first + most_pages))


class LayerPlacement(NamedTuple):
    """This says which page table and which buffer a layer uses."""

    group: int
    buffer: int
    offset: int = 0  # The layer starts this far into the buffer's width.


@dataclass(frozen=True)
class KVCacheLayout:
    """The layout assigns every layer to a KV cache group and a buffer."""

    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    buffers: tuple[BufferSpec, ...] = ()
    # There is one for each layer, which is None if the layer reads no pages.
    placements: tuple[LayerPlacement | None, ...] = ()
    state_bytes: int = 0  # This is the size of one state slot.

    @property
    def is_int8(self) -> bool:
        return any(buffer.dtype == "int8" for buffer in self.buffers)

    @property
    def bytes_per_slot(self) -> int:
        """Return the bytes that one token takes in one page, over all the buffers."""
        return sum(buffer.bytes_per_token for buffer in self.buffers)

    def peak_pages(self, num_tokens: int) -> int:
        """Return the most pages that a sequence of this length holds at once."""
        return sum(len(group.page_range(0, num_tokens)) for group in self.groups)

    def longest_sequence(self, num_pages: int, limit: int) -> int:
        """Return the length of the longest sequence that fits in these pages, up to `limit`."""
        fits = 0
        too_long = limit + 1
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            if self.peak_pages(middle) <= num_pages:
                fits = middle
            else:
                too_long = middle
        return fits


def single_group_layout(specs: Sequence[CacheSpec]) -> KVCacheLayout:
    """Return a layout in which every layer has its own buffer and keeps every position."""
    paged = _paged_specs(specs)
    placements = {layer: LayerPlacement(0, buffer) for buffer, layer in enumerate(paged)}
    buffers = [spec.buffer for spec in paged.values()]
    return _complete_layout(specs, [CacheGroup()], buffers, placements)


def plan_layout(specs: Sequence[CacheSpec], context: int, max_step_tokens: int) -> KVCacheLayout:
    """Return a layout in which sliding-window layers keep only their window.

    All layers keep every position instead if they cannot share buffers, or cannot be divided into
    nearly equal groups. They also do beside recurrent layers, whose snapshots may lie anywhere.
    """
    paged = _paged_specs(specs)
    if not paged or any(isinstance(spec, RecurrentSpec) for spec in specs):
        return single_group_layout(specs)
    widest = max((spec.buffer for spec in paged.values()), key=lambda buffer: buffer.width)
    if not all(spec.buffer.divides(widest) for spec in paged.values()):
        return single_group_layout(specs)

    layers_by_kind: dict[tuple[int | None, int], list[int]] = defaultdict(list)
    for layer, spec in paged.items():
        layers_by_kind[_effective_window(spec, context), spec.buffer.width].append(layer)
    if all(window is None for window, _ in layers_by_kind):
        return single_group_layout(specs)
    buffer_counts = []
    for (_, width), layers in layers_by_kind.items():
        buffer_counts.append(ceil(len(layers) * width / widest.width))
    num_buffers = _choose_group_size(buffer_counts)
    if num_buffers is None:
        return single_group_layout(specs)

    groups: list[CacheGroup] = []
    placements: dict[int, LayerPlacement] = {}
    for (window, width), layers in layers_by_kind.items():
        layers_per_group = num_buffers * widest.width // width
        for first in range(0, len(layers), layers_per_group):
            for index, layer in enumerate(layers[first : first + layers_per_group]):
                buffer, offset = divmod(index * width, widest.width)
                placements[layer] = LayerPlacement(len(groups), buffer, offset)
            groups.append(CacheGroup(window, max_step_tokens))
    return _complete_layout(specs, groups, [widest] * num_buffers, placements)


def _paged_specs(specs: Sequence[CacheSpec]) -> dict[int, _PagedSpec]:
    """Return the specs of the layers that write pages, by their indices."""
    return {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, _PagedSpec)}


def _complete_layout(
    specs: Sequence[CacheSpec],
    groups: list[CacheGroup],
    buffers: list[BufferSpec],
    paged_placements: dict[int, LayerPlacement],
) -> KVCacheLayout:
    """Add the layers that write no pages to the placements of those that do."""
    placements = []
    state_bytes = 0
    for layer, spec in enumerate(specs):
        source = spec.source_layer if isinstance(spec, SharedCacheSpec) else layer
        placements.append(paged_placements.get(source))
        if isinstance(spec, RecurrentSpec):
            state_bytes += spec.state_size * _DTYPE_BYTES["float32"]
    return KVCacheLayout(tuple(groups), tuple(buffers), tuple(placements), state_bytes)


def _effective_window(spec: _PagedSpec, context: int) -> int | None:
    """Return a layer's window, or None if no sequence within the context can outgrow it."""
    if isinstance(spec, SlidingWindowSpec) and spec.window < context:
        return spec.window
    return None


def _choose_group_size(layer_counts: list[int]) -> int | None:
    """Return the group size that wastes least, given how many buffers each kind of layer fills."""
    num_layers = sum(layer_counts)
    best_size = None
    least_padding = _MAX_PADDING * num_layers
    for size in range(1, max(layer_counts) + 1):
        num_groups = sum(ceil(count / size) for count in layer_counts)
        padding = num_groups * size - num_layers
        # On a tie the larger size wins, since it makes fewer groups.
        if num_groups <= _MAX_GROUPS and padding <= least_padding:
            best_size = size
            least_padding = padding
    return best_size
