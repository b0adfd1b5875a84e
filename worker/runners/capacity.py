"""This module works out how many sequences and KV cache pages fit in the memory budget."""

import logging
import math
from dataclasses import dataclass, field, replace

import torch

from worker.errors import LoadError
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.kv_cache.spec import KVCacheLayout
from worker.loading.plan import USABLE_BUDGET_SHARE, LoadPlan
from worker.options import WorkerOptions, format_size
from worker.runners.probes import PROBE_STATE_SLOTS, pages_to_allocate

log = logging.getLogger(__name__)

# CUDA's libraries and graphs may take this much outside torch's allocator, or a twentieth of a GPU.
_CUDA_OVERHEAD_BYTES = 400 << 20
_CUDA_OVERHEAD_DIVISOR = 20
# By default, the cache holds this many whole contexts, or this many tokens for each batch slot.
_DEFAULT_CONTEXTS = 4
_DEFAULT_TOKENS_PER_SEQUENCE = 512
# On a GPU whose activations were measured, it takes this share of the room. The rest is for a draft
# model's activations and graphs. A small model stops at those contexts for each batch slot.
_DEFAULT_GPU_SHARE = 0.9
# Snapshots of recurrent state get this many slots, within this share of the room. They also use the
# slots that the running sequences leave.
_MAX_SNAPSHOTS = 16
_SNAPSHOT_SHARE = 0.125


@dataclass(frozen=True)
class Footprint:
    """These are the bytes that a runner takes."""

    per_token: int  # This is for one token in one page of the cache.
    per_sequence: int = 0  # This state does not depend on the length, as in Mamba.
    # The next three are taken only while a forward runs.
    per_cached_token: int = 0
    per_new_token: int = 0
    per_token_pair: int = 0  # A pair is a new token and any token of its sequence.
    # The layout says how many pages a sequence needs.
    layout: KVCacheLayout = field(default_factory=KVCacheLayout)

    @classmethod
    def of_layout(cls, layout: KVCacheLayout) -> "Footprint":
        return cls(per_token=layout.bytes_per_slot, per_sequence=layout.state_bytes, layout=layout)

    def cache_bytes(self, num_sequences: int, length: int) -> int:
        """Return the size of a padded cache."""
        return num_sequences * (self.per_sequence + length * self.per_token)

    def longest_forward(self, free_bytes: int) -> int:
        """Return the most tokens that one forward can take from the start of a sequence."""
        quadratic = self.per_token_pair
        linear = max(1, self.per_new_token)
        if quadratic == 0:
            return free_bytes // linear
        root = math.sqrt(linear * linear + 4 * quadratic * free_bytes)
        return int((root - linear) / (2 * quadratic))


@dataclass(frozen=True)
class Capacity:
    """These are the limits that the memory budget sets."""

    context_length: int
    max_batch_size: int
    num_pages: int
    footprint: Footprint
    activation_bytes: int  # This much is left for a prefill's activations.
    # The fused runner has this many state slots beyond those of a full batch.
    num_snapshots: int = 0

    @property
    def num_state_slots(self) -> int:
        return self.max_batch_size + self.num_snapshots if self.footprint.per_sequence else 0

    @property
    def cache_bytes(self) -> int:
        page_bytes = self.num_pages * PAGE_SIZE * self.footprint.per_token
        return page_bytes + self.num_state_slots * self.footprint.per_sequence

    def max_forward_tokens(self, length: int) -> int:
        """Return the most new tokens in one forward of a sequence of this length."""
        token_bytes = self.footprint.per_new_token + length * self.footprint.per_token_pair
        return max(PAGE_SIZE, self.activation_bytes // max(1, token_bytes))


@dataclass(frozen=True)
class MemoryBudget:
    """A budget is the memory of each device, and what the weights and the options ask of it."""

    context_length: int  # This is the length that is wanted. The cache may hold less.
    devices: tuple[torch.device, ...]
    limits: tuple[int, ...]  # These are the bytes that each device may use.
    plan: LoadPlan
    options: WorkerOptions
    activation_peaks: tuple[int, ...] | None = None  # These are set once they have been measured.
    draft_token_bytes: int = 0  # A draft model's cache adds this much for each token.
    # If more models are still to be loaded, the default cache takes only this share of its room.
    cache_share: float = 1.0
    # A draft model has no say in its capacity: it takes that of the served model.
    fixed_capacity: Capacity | None = None

    def allocation(self, capacity: Capacity, layout: KVCacheLayout) -> tuple[int, int]:
        """Return the pages and the state slots of a backend, with those that its checks need."""
        probes_later = self.options.lora_dir is not None
        num_state_slots = capacity.num_state_slots
        if probes_later and num_state_slots:
            num_state_slots += PROBE_STATE_SLOTS
        return pages_to_allocate(capacity.num_pages, layout, probes_later), num_state_slots

    @property
    def cache_room(self) -> int:
        """Return the bytes that the weights and a step's activations leave for the cache."""
        if self.activation_peaks is None:
            return self._room_beside(
                [int(limit * (1 - USABLE_BUDGET_SHARE)) for limit in self.limits]
            )
        reserved = []
        for peak, limit in zip(self.activation_peaks, self.limits, strict=True):
            reserved.append(peak + min(_CUDA_OVERHEAD_BYTES, limit // _CUDA_OVERHEAD_DIVISOR))
        return self._room_beside(reserved)

    @property
    def room_beside_weights(self) -> int:
        return self._room_beside([0] * len(self.limits))

    def capacity(self, footprint: Footprint, chunked_prefill: bool = True) -> Capacity:
        """Size the batch and the cache. Raise LoadError if the options ask for more than fits."""
        if self.fixed_capacity:
            return self.fixed_capacity
        # All of a draft model's cache lies on the first device.
        draft_bytes = math.ceil(self.draft_token_bytes / (self.plan.layer_shares[0] or 1))
        footprint = replace(footprint, per_token=footprint.per_token + draft_bytes)
        self._require_room_for_cache_size()
        batch_size = self._batch_size(footprint)
        num_snapshots = self._num_snapshots(footprint.layout)
        room = self.cache_room - (batch_size + num_snapshots) * footprint.per_sequence

        # A forward needs its working memory on each device, even on that with the fewest layers.
        smallest_share = min(share for share in self.plan.layer_shares if share)
        working_bytes = math.ceil(footprint.per_cached_token / smallest_share)
        page_bytes = (footprint.per_token + working_bytes) * PAGE_SIZE
        if footprint.per_token:
            num_pages = self._num_pages(footprint, room, page_bytes)
            room -= num_pages * page_bytes
        else:  # A recurrent model's tokens take no memory, so every sequence gets a whole context.
            num_pages = pages_for(self.context_length) * batch_size
        half_of_headroom = (self.room_beside_weights - self.cache_room) // 2
        activation_bytes = int(smallest_share * (room + half_of_headroom))

        context_length = self._context_length(footprint.layout, num_pages, page_bytes)
        if not chunked_prefill:
            context_length = self._within_one_forward(context_length, footprint, activation_bytes)
        return Capacity(
            context_length, batch_size, num_pages, footprint, activation_bytes, num_snapshots
        )

    def _room_beside(self, reserved: list[int]) -> int:
        """Return the largest cache. Each device holds its layers' share, so the fullest decides."""
        rooms = []
        for limit, weight_bytes, reserved_bytes, share in zip(
            self.limits,
            self.plan.weight_bytes_per_device,
            reserved,
            self.plan.layer_shares,
            strict=True,
        ):
            if share:
                rooms.append((limit - weight_bytes - reserved_bytes) / share)
        return int(min(rooms))

    def _require_room_for_cache_size(self) -> None:
        asked = self.options.kv_cache_size
        if asked and asked > self.cache_room:
            raise LoadError(
                f"--kv-cache-size is {format_size(asked)}, but the memory budget "
                f"leaves {format_size(max(self.cache_room, 0))} beside the weights."
            )

    def _batch_size(self, footprint: Footprint) -> int:
        wanted = self.options.max_batch_size
        state_bytes = footprint.per_sequence
        if not state_bytes:
            return wanted
        if footprint.per_token:
            room = self.cache_room // 2  # The other half is for the tokens.
        else:
            room = min(self.cache_room, self.options.kv_cache_size or self.cache_room)
        # A step makes each sequence's new state beside its old one.
        batch_size = min(wanted, room // state_bytes, self.cache_room // (2 * state_bytes))
        if batch_size < 1:
            raise LoadError(
                f"One sequence's state takes {format_size(state_bytes)}, a step needs two copies, "
                f"and the cache may take {format_size(max(room, 0))}: "
                "see --max-memory and --kv-cache-size."
            )
        if batch_size < wanted:
            log.warning(
                "Lowered the batch from %d sequences to the %d that fit", wanted, batch_size
            )
        return batch_size

    def _num_snapshots(self, layout: KVCacheLayout) -> int:
        if not layout.state_bytes:
            return 0
        most_that_fit = int(_SNAPSHOT_SHARE * self.cache_room) // layout.state_bytes
        return max(1, min(_MAX_SNAPSHOTS, most_that_fit))

    def _num_pages(self, footprint: Footprint, room: int, page_bytes: int) -> int:
        """Return the size of the cache. `page_bytes` includes a forward's working memory.

        --kv-cache-size decides, if it is given. An explicit --max-model-len may raise the default.
        """
        options = self.options
        most_pages = room // page_bytes
        if options.kv_cache_size:
            return min(options.kv_cache_size // (footprint.per_token * PAGE_SIZE), most_pages)

        # The default size ignores sliding windows. What they save serves more sequences.
        pages_per_group = _DEFAULT_CONTEXTS * pages_for(self.context_length)
        if self.activation_peaks is None:
            sequence_length = min(self.context_length, _DEFAULT_TOKENS_PER_SEQUENCE)
            batch_pages = options.max_batch_size * pages_for(sequence_length)
            pages_per_group = max(pages_per_group, batch_pages)
            default_limit = most_pages // 2
        else:
            pages_per_group *= options.max_batch_size
            default_limit = int(_DEFAULT_GPU_SHARE * most_pages)
        default_limit = int(self.cache_share * default_limit)
        num_pages = min(pages_per_group * len(footprint.layout.groups), default_limit)
        if options.max_model_len:
            one_context = footprint.layout.peak_pages(self.context_length)
            return min(max(num_pages, one_context), most_pages)
        return num_pages

    def _context_length(self, layout: KVCacheLayout, num_pages: int, page_bytes: int) -> int:
        wanted = self.context_length
        fits = layout.longest_sequence(num_pages, wanted)
        if fits == 0 or (self.options.max_model_len and fits < wanted):
            raise LoadError(
                f"The cache has room for {fits} tokens, and one context of "
                f"{wanted} needs {format_size(layout.peak_pages(wanted) * page_bytes)}: "
                "see --max-model-len, --kv-cache-size and --max-memory."
            )
        if fits < wanted:
            log.warning("Lowered the context from %d tokens to what the cache holds", wanted)
        return fits

    def _within_one_forward(self, context_length: int, footprint: Footprint, room: int) -> int:
        """Lower the context of a model that must prefill a whole prompt at once."""
        longest = footprint.longest_forward(room)
        if longest >= context_length:
            return context_length
        log.warning("The memory budget allows prompts of at most %d tokens", longest)
        if self.options.max_model_len:
            return context_length
        return max(longest, PAGE_SIZE)
