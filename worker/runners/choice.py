"""Choosing the fastest runner that is right for a model, and sizing its cache."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from worker.engine.pages import PAGE_TOKENS, pages_for
from worker.engine.step import Runner
from worker.errors import LoadError, summary
from worker.loading.anatomy import declared_context, original_context
from worker.loading.model import Loaded
from worker.options import WorkerOptions, format_size
from worker.runners.checks import Check, Checker, Probes, runs_without_error
from worker.runners.fused.decoder import UnsupportedError
from worker.runners.fused.runner import FusedRunner, fused_token_bytes
from worker.runners.fused.structure import describe
from worker.runners.generic.cache_layout import CacheLayout, cache_bytes
from worker.runners.generic.model_calls import PADDINGS, ModelCalls
from worker.runners.generic.runner import Abilities, GenericRunner

log = logging.getLogger(__name__)

_UNDECLARED_CONTEXT = 4096
_DEFAULT_CONTEXTS = 4
_DEFAULT_TOKENS_PER_ROW = 512
_PROBE_PAGES = 8


@dataclass(frozen=True)
class Capacity:
    context: int
    pages: int
    cache_bytes: int


@dataclass(frozen=True)
class Choice:
    runner: Runner
    reason: str
    batches: bool
    capacity: Capacity
    checks: list[Check]


class RunnerChooser:
    def __init__(
        self, loaded: Loaded, calls: ModelCalls, probes: Probes, room: int, options: WorkerOptions
    ) -> None:
        """`room` is the memory that the budget leaves for the cache."""
        self._loaded = loaded
        self._calls = calls
        self._probes = probes
        self._room = room
        self._options = options
        self._config = loaded.model.config.get_text_config()
        declared = declared_context(self._config)
        self._context = options.max_model_len or declared or _UNDECLARED_CONTEXT
        if declared and self._context > declared:
            log.warning("--max-model-len is beyond the %d tokens that the model declares", declared)
        checked = options.startup_checks
        self._checker = (
            Checker(calls, probes, loaded.plan.dtype, loaded.kernel_name) if checked else None
        )

    def choose(self) -> Choice:
        if self._options.runner == "generic":
            return self._generic("--runner generic")
        try:
            return self._fused()
        except UnsupportedError as error:
            if self._options.runner == "fused":
                raise LoadError(f"--runner fused cannot serve this model: {error}.") from None
            return self._generic(f"not fused, because {error}")

    def _fused(self) -> Choice:
        loaded = self._loaded
        decoder = describe(loaded.model, self._context)
        capacity = self._capacity(fused_token_bytes(decoder, loaded), 0)
        pages = max(capacity.pages, _PROBE_PAGES)
        runner = FusedRunner(decoder, loaded, pages, self._options.max_batch_size)
        if self._checker and not self._checker.verify(
            "fused = own forward", lambda: runner, True, True
        ):
            detail = self._checker.results[-1].detail
            raise UnsupportedError(f"it does not match the model's own forward ({detail})")
        return Choice(runner, f"the {decoder.family} family", True, capacity, self._results())

    def _generic(self, reason: str) -> Choice:
        can = Abilities()
        if not self._works("cached = own forward", can):
            can = Abilities(needs_cache_object=True)
            if not self._works("cached = own forward", can):
                can = Abilities(cached=False)
        self._calls.learn_head(self._probes.prompt(3))
        per_token = per_row = 0
        if can.cached:
            short, long = self._probes.prompt(1), self._probes.prompt(3)
            caches = [self._prefill([short], can), self._prefill([long], can)]
            per_token = (cache_bytes(caches[1]) - cache_bytes(caches[0])) // 2
            per_row = cache_bytes(caches[0]) - per_token * len(short)
            can = self._with_batching(can, caches, short, long)
            chunked = replace(can, chunked=True)
            # Some recurrent layers restart at each chunk, and only float32's tolerance is sure
            # to show it.
            provable = per_row < per_token or self._loaded.plan.dtype == "float32"
            if (
                self._checker
                and provable
                and self._works("chunked = own forward", chunked, chunked=True)
            ):
                can = chunked
        if not can.layout:
            slower = "one sequence per forward" if can.cached else "without a cache, slowly"
            failed = [check for check in self._results() if not check.passed]
            why = "".join(f" ({c.name}: {c.detail})" for c in failed if c.name[:5] != "chunk")
            log.warning("Serving %s%s", slower, why)
        capacity = self._capacity(per_token, per_row)
        return Choice(self._runner(can), reason, bool(can.layout), capacity, self._results())

    def _with_batching(
        self, can: Abilities, caches: list[Any], short: list[int], long: list[int]
    ) -> Abilities:
        name = "batched = own forward"
        try:
            pair = self._prefill([short, short], can)
            layout = CacheLayout(caches[0], pair, caches[1], (len(short), len(long)))
        except Exception as error:
            if self._checker:
                self._checker.results.append(Check(name, False, summary(error)))
            return can
        ways = [replace(can, layout=layout, padding=padding) for padding in PADDINGS]
        working = next((way for way in ways if self._works(name, way, together=True)), None)
        if working is None:
            self._works(name, ways[0], together=True)  # so that the usual way is the one reported
        return working or can

    def _prefill(self, rows: list[list[int]], can: Abilities) -> Any:
        ids = torch.tensor(rows, device=self._calls.device)
        cache = self._calls.new_cache() if can.needs_cache_object else None
        return self._calls.step(ids, ids.shape[1], cache, [ids.shape[1]] * len(rows))[1]

    def _runner(self, can: Abilities) -> GenericRunner:
        return GenericRunner(self._calls, can, original_context(self._config))

    def _works(
        self, name: str, can: Abilities, together: bool = False, chunked: bool = False
    ) -> bool:
        def build() -> Runner:
            if (
                not together
                and not chunked
                and self._prefill([self._probes.prompt(1)], can) is None
            ):
                raise ValueError("the model returns no cache")
            return self._runner(can)

        if self._checker:
            return self._checker.verify(name, build, together, chunked)
        return runs_without_error(build, self._probes, together)

    def _results(self) -> list[Check]:
        return self._checker.results if self._checker else []

    def _capacity(self, per_token: int, per_row: int) -> Capacity:
        """`per_row` is state whose size does not depend on the length, as Mamba's."""
        options = self._options
        room = self._room - per_row * options.max_batch_size
        if options.kv_cache_size and options.kv_cache_size > room:
            raise LoadError(
                f"--kv-cache-size is {format_size(options.kv_cache_size)}, but the memory budget "
                f"leaves {format_size(max(room, 0))} beside the weights."
            )
        if not per_token:
            pages = pages_for(self._context) * options.max_batch_size
            return Capacity(self._context, pages, per_row * options.max_batch_size)
        page_bytes, one_context = per_token * PAGE_TOKENS, pages_for(self._context)
        if options.kv_cache_size:
            pages = options.kv_cache_size // page_bytes
        else:
            rows = pages_for(min(self._context, _DEFAULT_TOKENS_PER_ROW)) * options.max_batch_size
            pages = min(max(_DEFAULT_CONTEXTS * one_context, rows), room // 2 // page_bytes)
            if options.max_model_len:
                pages = min(max(pages, one_context), room // page_bytes)
        context = min(self._context, pages * PAGE_TOKENS)
        if pages < 1 or (options.max_model_len and context < self._context):
            raise LoadError(
                f"The cache has room for {max(context, 0)} tokens, and one context of "
                f"{self._context} needs {format_size(one_context * page_bytes)}: "
                "see --max-model-len, --kv-cache-size and --max-memory."
            )
        if context < self._context:
            log.warning("Lowered the context from %d tokens to what the cache holds", self._context)
        return Capacity(context, pages, pages * page_bytes)
