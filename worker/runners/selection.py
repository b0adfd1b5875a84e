"""This module selects the fastest runner that passes the start-up checks for a model."""

import copy
import logging
from dataclasses import dataclass
from functools import partial

import torch

from worker.engine.runner import Runner
from worker.errors import LoadError
from worker.loading.model import LoadedModel
from worker.lora.layers import BASE_ADAPTER_ID, LoRAManager
from worker.model.hf_forward import HfForward
from worker.model.spec import UnsupportedError, describe
from worker.model.tracing.structure import find_structure
from worker.model.with_lora import with_adapters
from worker.runners.capacity import Capacity, MemoryBudget
from worker.runners.checks import Check, Checker, check_fast_path
from worker.runners.fused_builder import build_fused_runner
from worker.runners.generic.probe import CapabilityProbe
from worker.runners.generic.runner import GenericRunner
from worker.runners.probes import ProbePrompts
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
        _warn_of_overrides(forward)
        if self._options.startup_checks:
            log.info("Running the model's own forward, as the reference for the checks")
        self._checker = self._new_checker(probes)
        self._make_logits, self._sampler_checks = _select_sampler(
            budget.devices[0], probes.vocab_size
        )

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

    def _fused(self) -> SelectedRunner:
        log.info("Finding the model's structure")
        decoder, evidence = find_structure(
            self._loaded, self._forward.new_cache, self._probes.text, self._budget.context_length
        )
        self._checker.record(Check("parts = own code", True, evidence))
        adapters = self._forward.adapters
        if adapters:
            decoder = with_adapters(decoder, adapters)

        log.info("Setting up the fused runner and its KV cache")
        built = build_fused_runner(decoder, self._loaded, self._budget, self._make_logits)
        if not adapters or BASE_ADAPTER_ID in adapters.served_ids:
            _require_match(self._checker, "fused = own forward", self._probes, built.runner)
        if adapters and self._options.startup_checks:
            self._check_adapters(built.runner, adapters)
        return SelectedRunner(
            built.runner,
            describe(decoder),
            batches=True,
            reuses_prefixes=True,
            capacity=built.capacity,
            checks=self._checker.results + built.checks + self._sampler_checks,
            make_logits=self._make_logits,
        )

    def _check_adapters(self, runner: Runner, adapters: LoRAManager) -> None:
        for index in adapters.representative_ids():
            probes = copy.copy(self._probes)
            probes.adapter = index
            with self._forward.activate_adapters([index]):
                checker = self._new_checker(probes)
            name = f"fused = own forward, with {adapters.names[index]}"
            self._checker.record(_require_match(checker, name, probes, runner))

    def _generic(self, reason: str) -> SelectedRunner:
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
            checks=self._checker.results + self._sampler_checks,
            make_logits=self._make_logits,
        )

    def _new_checker(self, probes: ProbePrompts) -> Checker:
        reference = self._forward.reference_logits if self._options.startup_checks else None
        weight_format = self._loaded.plan.weight_format.value
        return Checker(reference, probes, weight_format, self._loaded.kernel_name)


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


def _require_match(checker: Checker, name: str, probes: ProbePrompts, runner: Runner) -> Check:
    check = checker.verify(name, lambda: probes.run(runner, batched=True, chunked=True))
    if not check.passed:
        raise UnsupportedError(f"it does not match the model's own forward ({check.detail})")
    return check
