"""Choosing the fastest runner that is right for a model."""

import copy
import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from worker.engine.step import Runner
from worker.errors import LoadError
from worker.loading.model import Loaded
from worker.runners.adapters import BASE
from worker.runners.capacity import Budget, Capacity, Footprint
from worker.runners.checks import PROBE_PAGES, Check, Checker, Probes, compare
from worker.runners.device_rows import DeviceRows, RowsOf, compare_with_host, on_host
from worker.runners.fused.adapting import with_adapters
from worker.runners.fused.cpu import NativeBackend, native_token_bytes
from worker.runners.fused.cuda.assembly import assemble
from worker.runners.fused.cuda.backend import torch_token_bytes
from worker.runners.fused.decoder import Decoder, UnsupportedError, describe
from worker.runners.fused.runner import FusedRunner
from worker.runners.fused.structure.finding import find_structure
from worker.runners.generic.model_calls import ModelCalls
from worker.runners.generic.runner import GenericRunner
from worker.runners.generic.survey import Survey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    runner: Runner
    reason: str
    batches: bool
    reuses_prefixes: bool
    capacity: Capacity
    checks: list[Check]
    rows_of: RowsOf = on_host


def choose_runner(loaded: Loaded, calls: ModelCalls, probes: Probes, budget: Budget) -> Choice:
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
    rows_of, sampling = _choose_sampler(budget.devices[0], probes.vocabulary)
    choice, reason = None, "--runner generic"
    if options.runner != "generic":
        try:
            choice = _fused(loaded, calls, probes, checker, budget, rows_of)
        except UnsupportedError as error:
            if options.runner == "fused":
                raise LoadError(f"--runner fused cannot serve this model: {error}.") from None
            reason = f"not fused, because {error}"
    if choice is None:
        log.info("Checking what the model's own forward can cache and batch")
        survey = Survey(calls, probes, checker, budget.context)
        can = survey.can
        capacity = budget.capacity(survey.footprint(), can.chunked)
        runner = GenericRunner(calls, can, capacity, rows_of)
        choice = Choice(runner, reason, bool(can.padding), can.reuses, capacity, [])
    return replace(choice, checks=checker.results + choice.checks + sampling, rows_of=rows_of)


def _choose_sampler(device: torch.device, vocabulary: int) -> tuple[RowsOf, list[Check]]:
    if device.type != "cuda":
        return on_host, []
    check = compare("GPU sampler = host's", partial(compare_with_host, device, vocabulary))
    return DeviceRows if check.passed else on_host, [check]


def _fused(
    loaded: Loaded,
    calls: ModelCalls,
    probes: Probes,
    checker: Checker,
    budget: Budget,
    rows_of: RowsOf,
) -> Choice:
    log.info("Finding the model's structure")
    decoder, proof = find_structure(loaded, calls.new_cache, probes.text, budget.context)
    checker.note(Check("parts = own code", True, proof))
    decoder = with_adapters(decoder, calls.adapters) if calls.adapters else decoder
    log.info("Setting up the fused runner and its KV cache")
    runner, capacity, pieces = fused_runner(decoder, loaded, budget, rows_of)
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
    return Choice(runner, describe(decoder), True, True, capacity, pieces)


def _require_match(checker: Checker, name: str, probes: Probes, runner: Runner) -> None:
    check = checker.verify(name, lambda: probes.run_in_chunks(runner, True))
    if not check.passed:
        raise UnsupportedError(f"it does not match the model's own forward ({check.detail})")


def fused_token_bytes(decoder: Decoder, loaded: Loaded) -> int:
    if loaded.kernels:
        return native_token_bytes(decoder, loaded.plan.dtype)
    return torch_token_bytes(decoder)


def fused_runner(
    decoder: Decoder, loaded: Loaded, budget: Budget, rows_of: RowsOf
) -> tuple[Runner, Capacity, list[Check]]:
    if not loaded.kernels:
        backend, capacity, pieces = assemble(decoder, budget, rows_of)
        return FusedRunner(decoder, backend), capacity, pieces
    capacity = budget.capacity(Footprint(fused_token_bytes(decoder, loaded)))
    native = NativeBackend(
        decoder, loaded.kernels, max(capacity.pages, PROBE_PAGES), loaded.plan.dtype
    )
    return FusedRunner(decoder, native), capacity, []
