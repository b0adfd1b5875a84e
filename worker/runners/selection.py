"""This module selects the fastest runner that passes the start-up checks for a model."""

import copy
import logging
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

import torch

from worker.disk_cache.store import DiskCache
from worker.engine.runner import Runner
from worker.errors import LoadError
from worker.loading.model import LoadedModel
from worker.lora.layers import BASE_ADAPTER_ID, LoRAManager
from worker.model.hf_forward import HfForward
from worker.model.spec import Decoder, UnsupportedError, describe
from worker.model.tracing.structure import find_structure
from worker.model.with_lora import with_adapters
from worker.runners.backends.torch.builder import max_step_rows
from worker.runners.backends.torch.device_weights import model_matrices
from worker.runners.backends.torch.matmul_selection import MatmulSelector
from worker.runners.capacity import Capacity, MemoryBudget
from worker.runners.checks import INT8_CACHE_TOLERANCE, Check, Checker, check_fast_path
from worker.runners.fused import FusedRunner
from worker.runners.fused_builder import build_fused_runner
from worker.runners.generic.probe import CapabilityProbe
from worker.runners.generic.runner import GenericRunner
from worker.runners.probes import ProbePrompts, first_spare_page
from worker.sampling.gpu import GpuLogits, LogitsFactory, compare_with_cpu, make_cpu_logits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SelectedRunner:
    """This is a runner that is ready to serve, with what /info says about it."""

    runner: Runner
    reason: str
    batches: bool
    reuses_prefixes: bool
    capacity: Capacity
    checks: list[Check]
    make_logits: LogitsFactory
    decoder: Decoder | None = None  # Only the fused runner has one.


class RunnerSelector:
    """The selector tries the fused runner first, and falls back on the generic runner."""

    def __init__(
        self, loaded: LoadedModel, forward: HfForward, probes: ProbePrompts, budget: MemoryBudget
    ) -> None:
        self._loaded = loaded
        self._forward = forward
        self._probes = probes
        self._budget = budget
        self._options = budget.options
        self._base_decoder: Decoder | None = None
        self._checked_targets: set[frozenset[str]] = set()
        _warn_of_overrides(forward)
        self._cached_checks = self._read_cached_checks()
        if self._cached_checks is None:
            _ = self._checker  # If the model's own forward fails, that is the error to report.
        self._make_logits, self._sampler_checks = _select_sampler(
            budget.devices[0], probes.vocab_size
        )

    @cached_property
    def _checker(self) -> Checker:
        if self._options.startup_checks:
            log.info("Running the model's own forward, as the reference for the checks")
        return self._new_checker(self._probes)

    def select(self) -> SelectedRunner:
        if self._options.runner == "generic":
            return self._generic("--runner generic")
        try:
            return self._fused()
        except UnsupportedError as error:
            if self._options.runner == "fused":
                raise LoadError(f"--runner fused cannot serve this model: {error}.") from None
            reason = f"not fused, because {error}"
        # This is outside the handler, so that the fused runner's memory has been freed.
        return self._generic(reason)

    def update_adapters(self, selected: SelectedRunner, new_id: int | None = None) -> None:
        """Make a running runner follow the manager's adapters, and check it with a new one.

        Raise `UnsupportedError` if the fused runner cannot serve that one.
        """
        runner = selected.runner
        adapters = self._forward.adapters
        if not isinstance(runner, FusedRunner) or not (adapters and self._base_decoder):
            return
        runner.backend.replace_decoder(with_adapters(self._base_decoder, adapters))
        if new_id is None or not self._options.startup_checks:
            return
        if adapters.targets_of(new_id) not in self._checked_targets:
            layout = runner.backend.layout
            self._probes.first_page = first_spare_page(selected.capacity.num_pages, layout)
            self._probes.first_state_slot = selected.capacity.num_state_slots
            self._check_adapter(runner, adapters, new_id, layout.is_int8)

    def _fused(self) -> SelectedRunner:
        log.info("Finding the model's structure")
        decoder, evidence = find_structure(
            self._loaded, self._forward.new_cache, self._probes.text, self._budget.context_length
        )
        self._base_decoder = decoder
        if self._forward.adapters:
            decoder = with_adapters(decoder, self._forward.adapters)
        try:
            return self._build_and_check(decoder, evidence, self._loaded)
        except UnsupportedError as error:
            if not self._loaded.plan.has_int8_kv_cache:
                raise
            reason = str(error)
        plan = replace(self._loaded.plan, has_int8_kv_cache=False)
        selected = self._build_and_check(decoder, evidence, replace(self._loaded, plan=plan))
        log.warning("Ignoring --kv-cache-dtype int8, because with that cache %s", reason)
        return selected

    def _build_and_check(
        self, decoder: Decoder, evidence: str, loaded: LoadedModel
    ) -> SelectedRunner:
        log.info("Setting up the fused runner and its KV cache")
        built = build_fused_runner(decoder, loaded, self._budget, self._make_logits)
        checks = self._cached_checks
        if checks is None:
            self._checker.record(Check("parts = own code", True, evidence))
            self._check_fused(built.runner, loaded.plan.has_int8_kv_cache)
            checks = self._checker.results
            if loaded is self._loaded:
                self._write_cached_checks(checks)
        return SelectedRunner(
            built.runner,
            describe(decoder),
            batches=True,
            reuses_prefixes=True,
            capacity=built.capacity,
            checks=checks + built.checks + self._sampler_checks,
            make_logits=self._make_logits,
            decoder=decoder,
        )

    def _check_fused(self, runner: Runner, has_int8_cache: bool) -> None:
        adapters = self._forward.adapters
        if not adapters or BASE_ADAPTER_ID in adapters.served_ids:
            name = "fused = own forward"
            _require_match(self._checker, name, self._probes, runner, has_int8_cache)
        if adapters and self._options.startup_checks:
            self._check_adapters(runner, adapters, has_int8_cache)

    def _checks_entry(self) -> tuple[DiskCache, str] | None:
        """Return where the fused runner's passed checks are cached, if they may be.

        On a GPU they depend on the driver, and take little time. They also depend on any adapter.
        """
        loaded = self._loaded
        if not (loaded.cache and loaded.kernels and self._options.startup_checks):
            return None
        if self._forward.adapters or self._options.runner == "generic":
            return None
        name = loaded.cache.entry_name(
            "checks",
            self._probes.whole_sequences,
            self._budget.context_length,
            loaded.kernel_name,
            loaded.plan.kv_cache_dtype,
        )
        return loaded.cache.store, name

    def _read_cached_checks(self) -> list[Check] | None:
        entry = self._checks_entry()
        records = entry and entry[0].read_json(entry[1])
        return [Check(**record) for record in records] if records else None

    def _write_cached_checks(self, checks: list[Check]) -> None:
        if entry := self._checks_entry():
            store, name = entry
            store.write_json(name, [asdict(check) for check in checks])

    def _check_adapters(self, runner: Runner, adapters: LoRAManager, has_int8_cache: bool) -> None:
        for adapter_id in adapters.representative_ids():
            self._checker.record(self._check_adapter(runner, adapters, adapter_id, has_int8_cache))

    def _check_adapter(
        self, runner: Runner, adapters: LoRAManager, adapter_id: int, has_int8_cache: bool
    ) -> Check:
        probes = copy.copy(self._probes)
        probes.adapter = adapter_id
        with self._forward.activate_adapters([adapter_id]):
            checker = self._new_checker(probes)
        name = f"fused = own forward, with {adapters.names[adapter_id]}"
        check = _require_match(checker, name, probes, runner, has_int8_cache)
        self._checked_targets.add(adapters.targets_of(adapter_id))
        return check

    def _generic(self, reason: str) -> SelectedRunner:
        if self._loaded.plan.has_int8_kv_cache:
            log.warning("Ignoring --kv-cache-dtype int8, which needs the fused runner")
        matmul_checks = self._select_matmuls_for_own_forward()
        log.info("Checking what the model's own forward can cache and batch")
        probe = CapabilityProbe(
            self._forward, self._probes, self._checker, self._budget.context_length
        )
        capabilities = probe.run()
        capacity = self._budget.capacity(probe.measure_footprint(), capabilities.chunked_prefill)
        return SelectedRunner(
            GenericRunner(self._forward, capabilities, capacity, self._make_logits),
            reason,
            batches=capabilities.padding is not None,
            reuses_prefixes=capabilities.reuses_prefixes,
            capacity=capacity,
            checks=self._checker.results + matmul_checks + self._sampler_checks,
            make_logits=self._make_logits,
        )

    def _select_matmuls_for_own_forward(self) -> list[Check]:
        if self._budget.devices[0].type != "cuda":
            return []
        dtype = self._loaded.plan.activation_dtype
        selector = MatmulSelector(dtype, max_step_rows(self._budget), as_graph=False)
        selector.select_for_matrices(model_matrices(self._loaded.model))
        return selector.checks

    def _new_checker(self, probes: ProbePrompts) -> Checker:
        reference = self._forward.reference_logits if self._options.startup_checks else None
        weight_format = self._loaded.plan.weight_format.value
        return Checker.for_probes(reference, probes, weight_format, self._loaded.kernel_name)


def _warn_of_overrides(forward: HfForward) -> None:
    if overrides := forward.skipped_overrides():
        log.warning(
            "The model's code overrides %s. The server has its own decoding loop, so whatever "
            "that adds is not applied, and replies may differ from those of its generate().",
            ", ".join(overrides),
        )


def _select_sampler(device: torch.device, vocab_size: int) -> tuple[LogitsFactory, list[Check]]:
    """Sample on the GPU if there is one and it agrees with the CPU's sampler."""
    if device.type != "cuda":
        return make_cpu_logits, []
    check = check_fast_path("GPU sampler = host's", partial(compare_with_cpu, device, vocab_size))
    return GpuLogits if check.passed else make_cpu_logits, [check]


def _require_match(
    checker: Checker, name: str, probes: ProbePrompts, runner: Runner, has_int8_cache: bool
) -> Check:
    run_probes = partial(probes.run, runner, batched=True, chunked=True)
    check = checker.verify(name, run_probes, INT8_CACHE_TOLERANCE if has_int8_cache else 0)
    if not check.passed:
        raise UnsupportedError(f"it does not match the model's own forward ({check.detail})")
    return check
