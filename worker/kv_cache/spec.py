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
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Literal, NamedTuple, assert_never

from worker.kv_cache.page_pool import PAGE_SIZE, pages_for

CacheDtype = Literal["float32", "float16", "bfloat16"]
_DTYPE_BYTES: dict[CacheDtype, int] = {"float32": 4, "float16": 2, "bfloat16": 2}

# Each group costs some bookkeeping in every step.
_MAX_GROUPS = 8
# A group with too few layers wastes the rest of its pages. At most this share may be wasted.
_MAX_PADDING = 0.15


@dataclass(frozen=True)
class BufferSpec:
    """This describes the keys and values that one layer stores for each token."""

    num_kv_heads: int
    head_dim: int
    dtype: CacheDtype
    device: str = "cpu"

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim * _DTYPE_BYTES[self.dtype]


@dataclass(frozen=True)
class FullAttentionSpec:
    """The layer keeps the keys and values of every position."""

    buffer: BufferSpec


@dataclass(frozen=True)
class SlidingWindowSpec:
    """The layer keeps only the last `window` positions, the query's own included."""

    buffer: BufferSpec
    window: int


CacheSpec = FullAttentionSpec | SlidingWindowSpec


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


@dataclass(frozen=True)
class KVCacheLayout:
    """The layout assigns every layer to a KV cache group and a buffer."""

    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    buffers: tuple[BufferSpec, ...] = ()
    placements: tuple[LayerPlacement, ...] = ()  # There is one for each layer.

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
    return KVCacheLayout(
        groups=(CacheGroup(),),
        buffers=tuple(spec.buffer for spec in specs),
        placements=tuple(LayerPlacement(group=0, buffer=index) for index in range(len(specs))),
    )


def plan_layout(specs: Sequence[CacheSpec], context: int, max_step_tokens: int) -> KVCacheLayout:
    """Return a layout in which sliding-window layers keep only their window.

    Layers can share a buffer only if they store the same shape on the same device. If they do not,
    or if they cannot be divided into nearly equal groups, all of them keep every position.
    """
    if len({spec.buffer for spec in specs}) > 1:
        return single_group_layout(specs)

    layers_by_window: dict[int | None, list[int]] = defaultdict(list)
    for index, spec in enumerate(specs):
        layers_by_window[_effective_window(spec, context)].append(index)
    group_size = _choose_group_size([len(layers) for layers in layers_by_window.values()])
    if group_size is None:
        return single_group_layout(specs)

    groups: list[CacheGroup] = []
    placements: dict[int, LayerPlacement] = {}
    for window, layers in layers_by_window.items():
        for first in range(0, len(layers), group_size):
            for buffer, layer in enumerate(layers[first : first + group_size]):
                placements[layer] = LayerPlacement(len(groups), buffer)
            groups.append(CacheGroup(window, max_step_tokens))
    return KVCacheLayout(
        groups=tuple(groups),
        buffers=(specs[0].buffer,) * group_size,
        placements=tuple(placements[layer] for layer in range(len(specs))),
    )


def _effective_window(spec: CacheSpec, context: int) -> int | None:
    """Return a layer's window, or None if no sequence within the context can outgrow it."""
    match spec:
        case FullAttentionSpec():
            return None
        case SlidingWindowSpec(window=window):
            return window if window < context else None
        case _:
            assert_never(spec)


def _choose_group_size(layer_counts: list[int]) -> int | None:
    """Return the group size that wastes least, given how many layers have each window."""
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
