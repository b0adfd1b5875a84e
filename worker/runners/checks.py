"""The start-up checks require each faster path to give the distribution of the plain forward."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from worker.errors import LoadError, MissingPackageError, is_device_lost, summarize_error
from worker.runners.probes import DECODE_STEPS, ProbePrompts

log = logging.getLogger(__name__)

# The tolerances are mean KL divergences in nats. docs/models.md says what healthy models measure.
_TOLERANCE = {"float32": 1e-5, "float16": 0.01, "bfloat16": 0.035, "int8": 0.035, "int4": 0.035}
# bitsandbytes' int8 picks its outlier columns from all rows, so it rounds each batch differently.
_LLM_INT8_TOLERANCE = 0.1
INT8_CACHE_TOLERANCE = 0.035  # An int8 KV cache may add this much.
_TRAINED_LOGIT_VARIANCE = 4  # A trained model's logits vary at least this much.


@dataclass(frozen=True)
class Check:
    """This is the result of one start-up check, as /info reports it."""

    name: str
    passed: bool
    detail: str


class Checker:
    """A checker compares runners with the logits of the model's own forward, without a cache.

    If it has none, it trusts whatever runs without an error, and reports nothing.
    """

    def __init__(self, expected: Tensor | None, dtype: str, kernels: str) -> None:
        self.results: list[Check] = []
        self._tolerance = _TOLERANCE[dtype]
        if dtype == "int8" and kernels == "bitsandbytes":
            self._tolerance = _LLM_INT8_TOLERANCE
        self._expected = expected

    @classmethod
    def for_probes(
        cls,
        reference: Callable[[list[int]], Tensor] | None,
        probes: ProbePrompts,
        dtype: str,
        kernels: str,
    ) -> "Checker":
        """Return a checker that expects what `reference` gives for the probes, if there is one."""
        expected = None if reference is None else _reference_logits(reference, probes, dtype)
        checker = cls(expected, dtype, kernels)
        checker.record(Check("finite logits", True, "on plain text"))
        return checker

    def verify(
        self, name: str, run_probe: Callable[[], Tensor], extra_tolerance: float = 0
    ) -> Check:
        """Check and record a path. `run_probe` returns logits as `ProbePrompts.run` does."""
        try:
            actual = run_probe()
            expected = actual if self._expected is None else self._expected[: len(actual)]
            kl = mean_kl(expected, actual)
            # Untrained weights give a flat distribution, in which any mistake looks small.
            variance = float(expected.nan_to_num(neginf=0).var(-1).mean())
            tolerance = self._tolerance + extra_tolerance
            tolerance *= min(1, variance / _TRAINED_LOGIT_VARIANCE)
            check = Check(name, kl <= tolerance, f"KL {kl:.1e}")
        except Exception as error:
            if is_device_lost(error):
                raise
            check = Check(name, False, summarize_error(error))
        self.record(check)
        return check

    def record(self, check: Check) -> None:
        """Add a result, in place of any earlier one of its name."""
        if self._expected is not None:
            others = [result for result in self.results if result.name != check.name]
            self.results = [*others, check]


def _reference_logits(
    reference: Callable[[list[int]], Tensor], probes: ProbePrompts, dtype: str
) -> Tensor:
    try:
        rows = [reference(tokens)[-DECODE_STEPS - 1 :].cpu() for tokens in probes.whole_sequences]
        logits = torch.cat(rows)
    except MissingPackageError:
        raise
    except Exception as error:
        raise LoadError(f"The model's own forward fails: {summarize_error(error)}") from error
    if not logits.amax(-1).isfinite().all():
        hint = " float16 may be overflowing: try bfloat16." if dtype == "float16" else ""
        raise LoadError(f"The model gives NaN or infinite logits on plain text.{hint}")
    return logits


def check_fast_path(name: str, trial: Callable[[], str]) -> Check:
    """Run a comparison of a fast kernel with the plain one. It raises, or says what it covered."""
    try:
        return Check(name, True, trial())
    except Exception as error:
        if is_device_lost(error):
            raise
        log.warning("Using the plain path, because %s failed: %s", name, summarize_error(error))
        return Check(name, False, summarize_error(error))


def mean_kl(expected: Tensor, actual: Tensor) -> float:
    """Return KL(expected || actual), averaged over rows of logits. A NaN in `actual` gives NaN."""
    log_p = expected.double().log_softmax(-1)
    log_q = actual.double().log_softmax(-1)
    terms = torch.where(log_p > -torch.inf, log_p.exp() * (log_p - log_q), 0)
    return float(terms.sum(-1).mean())
