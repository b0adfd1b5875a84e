"""Choosing the fastest runner that is right for a model."""

import logging
from dataclasses import dataclass

from worker.engine.step import Runner
from worker.errors import LoadError
from worker.loading.model import Loaded
from worker.runners.capacity import Budget, Capacity, Footprint
from worker.runners.checks import Check, Checker, Probes
from worker.runners.fused.decoder import UnsupportedError, describe
from worker.runners.fused.runner import fused_runner, fused_token_bytes
from worker.runners.fused.structure.finding import find_structure
from worker.runners.generic.model_calls import ModelCalls
from worker.runners.generic.runner import GenericRunner
from worker.runners.generic.survey import Survey

log = logging.getLogger(__name__)

_PROBE_PAGES = 8


@dataclass(frozen=True)
class Choice:
    runner: Runner
    reason: str
    batches: bool
    reuses_prefixes: bool
    capacity: Capacity
    checks: list[Check]


def choose_runner(loaded: Loaded, calls: ModelCalls, probes: Probes, budget: Budget) -> Choice:
    options = budget.options
    reference = calls.reference if options.startup_checks else None
    checker = Checker(reference, probes, loaded.plan.dtype, loaded.kernel_name)
    reason = "--runner generic"
    if options.runner != "generic":
        try:
            return _fused(loaded, calls, probes, checker, budget)
        except UnsupportedError as error:
            if options.runner == "fused":
                raise LoadError(f"--runner fused cannot serve this model: {error}.") from None
            reason = f"not fused, because {error}"
    survey = Survey(calls, probes, checker, budget.context)
    can = survey.can
    capacity = budget.capacity(survey.footprint(), can.chunked)
    runner = GenericRunner(calls, can, capacity)
    return Choice(runner, reason, bool(can.padding), can.reuses, capacity, checker.results)


def _fused(
    loaded: Loaded, calls: ModelCalls, probes: Probes, checker: Checker, budget: Budget
) -> Choice:
    decoder, proof = find_structure(loaded, calls.new_cache, probes.text, budget.context)
    checker.note(Check("parts = own code", True, proof))
    capacity = budget.capacity(Footprint(fused_token_bytes(decoder, loaded)))
    runner = fused_runner(decoder, loaded, max(capacity.pages, _PROBE_PAGES), capacity.rows)
    check = checker.verify("fused = own forward", lambda: probes.run_in_chunks(runner, True))
    if not check.passed:
        raise UnsupportedError(f"it does not match the model's own forward ({check.detail})")
    return Choice(runner, describe(decoder), True, True, capacity, checker.results)
