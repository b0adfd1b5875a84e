"""How many rows and tokens fit in the memory budget."""

import logging
import math
from dataclasses import dataclass, replace

import torch

from worker.errors import LoadError
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.loading.plan import HEADROOM, LoadPlan
from worker.options import WorkerOptions, format_size

log = logging.getLogger(__name__)

_LIBRARIES = 400 << 20  # what CUDA's libraries and graphs may take outside torch's allocator
_DEFAULT_CONTEXTS = 4
_DEFAULT_TOKENS_PER_ROW = 512


@dataclass(frozen=True)
class Footprint:
    """Bytes that a runner takes."""

    per_token: int
    per_row: int = 0  # state whose size does not depend on the length, as Mamba's
    # While a forward runs:
    per_cached_token: int = 0
    per_new_token: int = 0
    per_pair: int = 0  # of a new token and any token of its sequence

    def cache_bytes(self, rows: int, length: int) -> int:
        return rows * (self.per_row + length * self.per_token)


@dataclass(frozen=True)
class Capacity:
    context: int
    rows: int
    pages: int
    footprint: Footprint
    forward_bytes: int  # what is left for a prefill's activations

    @property
    def cache_bytes(self) -> int:
        each = self.footprint
        return self.pages * PAGE_SIZE * each.per_token + self.rows * each.per_row

    def forward_tokens(self, length: int) -> int:
        """The most new tokens in one forward of a sequence this long."""
        each = self.footprint.per_new_token + length * self.footprint.per_pair
        return max(PAGE_SIZE, self.forward_bytes // max(1, each))


@dataclass(frozen=True)
class MemoryBudget:
    context: int  # that is wanted
    devices: tuple[torch.device, ...]
    limits: tuple[int, ...]  # bytes on each device
    plan: LoadPlan
    options: WorkerOptions
    activations: tuple[int, ...] | None = None  # bytes on each device, if they were measured
    draft_token_bytes: int = 0  # of a draft model's cache
    settled: Capacity | None = None  # for a draft model, whose pages are the served one's

    @property
    def room(self) -> int:
        """For the cache, beside the weights and a step's activations."""
        guesses = [int(limit * (1 - HEADROOM)) for limit in self.limits]
        if self.activations is None:
            return self._room(guesses)
        pairs = zip(self.activations, self.limits, strict=True)
        return self._room([peak + min(_LIBRARIES, limit // 20) for peak, limit in pairs])

    @property
    def most_room(self) -> int:
        return self._room([0] * len(self.limits))

    def _room(self, reserved: list[int]) -> int:
        """Each device holds its layers' part of the cache, so the tightest one decides."""
        each = zip(self.limits, self.plan.weights, reserved, self.plan.shares, strict=True)
        return int(min((limit - held - kept) / share for limit, held, kept, share in each if share))

    def capacity(self, each: Footprint, chunked: bool = True) -> Capacity:
        if self.settled:
            return self.settled
        draft = self.draft_token_bytes / (self.plan.shares[0] or 1)  # all on the first device
        each = replace(each, per_token=each.per_token + math.ceil(draft))
        asked = self.options.kv_cache_size
        if asked and asked > self.room:
            raise LoadError(
                f"--kv-cache-size is {format_size(asked)}, but the memory budget "
                f"leaves {format_size(max(self.room, 0))} beside the weights."
            )
        rows = self._rows(each)
        room = self.room - rows * each.per_row
        least = min(filter(None, self.plan.shares))  # a forward needs its memory on every device
        page_cost = (each.per_token + math.ceil(each.per_cached_token / least)) * PAGE_SIZE
        pages = (
            self._pages(each, room, page_cost) if each.per_token else pages_for(self.context) * rows
        )
        spare = (self.most_room - self.room) // 2
        forward = int(least * (room + spare - pages * page_cost * bool(each.per_token)))
        context = min(self.context, pages * PAGE_SIZE)
        if pages < 1 or (self.options.max_model_len and context < self.context):
            raise LoadError(
                f"The cache has room for {max(context, 0)} tokens, and one context of "
                f"{self.context} needs {format_size(pages_for(self.context) * page_cost)}: "
                "see --max-model-len, --kv-cache-size and --max-memory."
            )
        if context < self.context:
            log.warning("Lowered the context from %d tokens to what the cache holds", self.context)
        if not chunked and (longest := _longest_forward(each, forward)) < context:
            log.warning("The memory budget holds a forward of at most %d tokens", longest)
            context = context if self.options.max_model_len else max(longest, PAGE_SIZE)
        return Capacity(context, rows, pages, each, forward)

    def _rows(self, each: Footprint) -> int:
        wanted = self.options.max_batch_size
        if not each.per_row:
            return wanted
        # A step makes a row's new state beside its old one. Tokens, if any, get half.
        room = (
            self.room // 2
            if each.per_token
            else min(self.room, self.options.kv_cache_size or self.room)
        )
        rows = min(wanted, room // each.per_row, self.room // (2 * each.per_row))
        if rows < 1:
            raise LoadError(
                f"One sequence's state takes {format_size(each.per_row)}, twice over in a step, "
                f"and the cache may take {format_size(max(room, 0))}: "
                "see --max-memory and --kv-cache-size."
            )
        if rows < wanted:
            log.warning("Lowered the batch from %d sequences to the %d that fit", wanted, rows)
        return rows

    def _pages(self, each: Footprint, room: int, page_cost: int) -> int:
        options, one_context = self.options, pages_for(self.context)
        if options.kv_cache_size:
            return min(options.kv_cache_size // (each.per_token * PAGE_SIZE), room // page_cost)
        batch = pages_for(min(self.context, _DEFAULT_TOKENS_PER_ROW)) * options.max_batch_size
        pages = min(max(_DEFAULT_CONTEXTS * one_context, batch), room // 2 // page_cost)
        return min(max(pages, one_context), room // page_cost) if options.max_model_len else pages


def _longest_forward(each: Footprint, size: int) -> int:
    a, b = each.per_pair, max(1, each.per_new_token)
    return int((math.sqrt(b * b + 4 * a * size) - b) / (2 * a)) if a else size // b
