"""Choosing the fastest runner that is right for a model."""

import copy
import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from worker.engine.batch import Runner
from worker.errors import LoadError
from worker.loading.model import LoadedModel
from worker.lora.layers import BASE
from worker.model.hf_forward import HfForward
from worker.model.spec import Decoder, UnsupportedError, describe
from worker.model.tracing.finding import find_structure
from worker.model.with_lora import with_adapters
from worker.runners.backends.native import NativeBackend, native_token_bytes
from worker.runners.backends.torch.assembly import assemble
from worker.runners.backends.torch.backend import torch_token_bytes
from worker.runners.capacity import Capacity, Footprint, MemoryBudget
from worker.runners.checks import PROBE_PAGES, Check, Checker, ProbePrompts, compare
from worker.runners.fused import FusedRunner
from worker.runners.generic.capabilities import CapabilityProbe
from worker.runners.generic.runner import GenericRunner
from worker.sampling.gpu import GpuLogits, LogitsFactory, compare_with_cpu, on_cpu

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SelectedRunner:
    runner: Runner
    reason: str
    batches: bool
    reuses_prefixes: bool
    capacity: Capacity
    checks: list[Check]
    make_logits: LogitsFactory = on_cpu


def choose_runner(
    loaded: LoadedModel, calls: HfForward, probes: ProbePrompts, budget: MemoryBudget
) -> SelectedRunner:
    options = budget.options
    if overrides := calls.skipped_overrides():
        log.warning(
            "The model's code overrides %s. The server has its own decoding loop, so whatever "
            "that adds is not applied, and replies may differ from those of its generate().",
            ", ".join(overrides),
        )
    reference = calls.reference if options.startup_checks else None
    if reference:
        log.info("Running the model's own forward, as the reference for the checks")
    checker = Checker(reference, probes, loaded.plan.dtype, loaded.kernel_name)
    make_logits, sampling = _choose_sampler(budget.devices[0], probes.vocabulary)
    choice, reason = None, "--runner generic"
    if options.runner != "generic":
        try:
            choice = _fused(loaded, calls, probes, checker, budget, make_logits)
        except UnsupportedError as error:
            if options.runner == "fused":
                raise LoadError(f"--runner fused cannot serve this model: {error}.") from None
            reason = f"not fused, because {error}"
    if choice is None:
        log.info("Checking what the model's own forward can cache and batch")
        survey = CapabilityProbe(calls, probes, checker, budget.context)
        can = survey.can
        capacity = budget.capacity(survey.footprint(), can.chunked)
        runner = GenericRunner(calls, can, capacity, make_logits)
        choice = SelectedRunner(runner, reason, bool(can.padding), can.reuses, capacity, [])
    return replace(
        choice, checks=checker.results + choice.checks + sampling, make_logits=make_logits
    )


def _choose_sampler(device: torch.device, vocabulary: int) -> tuple[LogitsFactory, list[Check]]:
    if device.type != "cuda":
        return on_cpu, []
    check = compare("GPU sampler = host's", partial(compare_with_cpu, device, vocabulary))
    return GpuLogits if check.passed else on_cpu, [check]


def _fused(
    loaded: LoadedModel,
    calls: HfForward,
    probes: ProbePrompts,
    checker: Checker,
    budget: MemoryBudget,
    make_logits: LogitsFactory,
) -> SelectedRunner:
    log.info("Finding the model's structure")
    decoder, proof = find_structure(loaded, calls.new_cache, probes.text, budget.context)
    checker.note(Check("parts = own code", True, proof))
    decoder = with_adapters(decoder, calls.adapters) if calls.adapters else decoder
    log.info("Setting up the fused runner and its KV cache")
    runner, capacity, pieces = fused_runner(decoder, loaded, budget, make_logits)
    if not calls.adapters or BASE in calls.adapters.served:
        _require_match(checker, "fused = own forward", probes, runner)
    if calls.adapters and budget.options.startup_checks:
        for index in calls.adapters.one_of_each_kind():
            adapted, name = copy.copy(probes), calls.adapters.names[index]
            adapted.adapter = index
            with calls.adapted([index]):
                own = Checker(calls.reference, adapted, loaded.plan.dtype, loaded.kernel_name)
            _require_match(own, f"fused = own forward, with {name}", adapted, runner)
            checker.note(own.results[-1])
    return SelectedRunner(runner, describe(decoder), True, True, capacity, pieces)


def _require_match(checker: Checker, name: str, probes: ProbePrompts, runner: Runner) -> None:
    check = checker.verify(name, lambda: probes.run_in_chunks(runner, True))
    if not check.passed:
        raise UnsupportedError(f"it does not match the model's own forward ({check.detail})")


def fused_token_bytes(decoder: Decoder, loaded: LoadedModel) -> int:
    if loaded.kernels:
        return native_token_bytes(decoder, loaded.plan.dtype)
    return torch_token_bytes(decoder)


def fused_runner(
    decoder: Decoder, loaded: LoadedModel, budget: MemoryBudget, make_logits: LogitsFactory
) -> tuple[Runner, Capacity, list[Check]]:
    if not loaded.kernels:
        backend, capacity, pieces = assemble(decoder, budget, make_logits)
        return FusedRunner(decoder, backend), capacity, pieces
    capacity = budget.capacity(Footprint(fused_token_bytes(decoder, loaded)))
    native = NativeBackend(
        decoder, loaded.kernels, max(capacity.pages, PROBE_PAGES), loaded.plan.dtype
    )
    return FusedRunner(decoder, native), capacity, []
