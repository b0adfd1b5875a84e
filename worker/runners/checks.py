"""Start-up checks: each faster path must give the distribution of the model's plain forward."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from worker.engine.batch import Chunk, Runner
from worker.engine.sequence import Sequence
from worker.errors import LoadError, MissingPackageError, is_device_lost, summary
from worker.kv_cache.page_pool import pages_for

log = logging.getLogger(__name__)

_TEXT = (
    "The old well behind the farm has never run dry, not even in the hottest summer that anyone "
    "in the village can remember. Children drop stones into it and count the seconds."
)
PROBE_PAGES = 8  # a runner needs these for the probes, whatever its cache
_STEPS = 4  # decode steps of each probe

# Mean KL in nats. docs/models.md has what healthy models measure.
_TOLERANCE = {"float32": 1e-5, "float16": 0.01, "bfloat16": 0.035, "int8": 0.035, "int4": 0.035}
_OUTLIER_TOLERANCE = 0.1  # bitsandbytes' int8 rounds differently for each set of rows


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


class ProbePrompts:
    """Two prompts of different lengths, each with a few tokens to follow it."""

    def __init__(
        self, encode: Callable[[str, bool], list[int]], vocabulary: int, limit: int
    ) -> None:
        # Through the tokenizer: some models fail without the special tokens that it adds.
        framed, text = encode(_TEXT, True), encode(_TEXT, False)
        at = next((i for i in range(len(framed)) if framed[i : i + len(text)] == text), 0)
        self._before, self._after = framed[:at], framed[at + len(text) :]
        self.vocabulary = vocabulary
        self.adapter = 0
        # A tokenizer may know more tokens than the model does.
        self.text = [token % vocabulary for token in text] * 40
        self.frame = len(self._before) + len(self._after)
        size = max(4, min(20, limit - _STEPS - self.frame))
        self.prompts = [self.prompt(size), self.prompt(max(1, size // 4))]
        self.full = [
            self.prompts[0] + self.text[size : size + _STEPS],
            self.prompts[1] + self.text[max(1, size // 4) :][:_STEPS],
        ]

    def prompt(self, size: int) -> list[int]:
        return self._before + self.text[:size] + self._after

    def run(self, runner: Runner, together: bool = False, start: int = 0) -> Tensor:
        """The logits of the first prompt, or of both, and of the tokens that follow.

        The runner must find the first `start` tokens among what it has kept.
        """
        sequences = self._sequences(2 if together else 1)
        sequences[0].computed = sequences[0].reused = start
        logits = self._finish(runner, sequences)
        if sequences[0].reused != start:
            raise ValueError("the prefix was not kept")
        return logits

    def run_in_chunks(self, runner: Runner, together: bool = False) -> Tensor:
        sequences = self._sequences(2 if together else 1)
        sequences[0].computed = len(sequences[0].tokens) // 2
        runner.run([Chunk(sequences[0], 0, sequences[0].computed)], lambda *_: None)
        return self._finish(runner, sequences)

    def _sequences(self, count: int) -> list[Sequence]:
        sequences, first_page = (
            [Sequence(list(p), adapter=self.adapter) for p in self.prompts[:count]],
            0,
        )
        for sequence, tokens in zip(sequences, self.full, strict=False):
            sequence.pages = list(range(first_page, first_page + pages_for(len(tokens))))
            first_page += len(sequence.pages)
        return sequences

    def _finish(self, runner: Runner, sequences: list[Sequence]) -> Tensor:
        steps = []
        for _ in range(_STEPS + 1):
            chunks = [Chunk(s, s.computed, len(s.tokens)) for s in sequences]
            steps.append(runner.run(chunks, lambda *_: None).numpy())
            for sequence, tokens in zip(sequences, self.full, strict=False):
                sequence.computed = len(sequence.tokens)
                sequence.tokens = tokens[: sequence.computed + 1]
        return torch.from_numpy(np.stack(steps, 1)).flatten(0, 1)


class Checker:
    """Without a `reference`, it trusts whatever runs without an error, and reports nothing."""

    def __init__(
        self,
        reference: Callable[[list[int]], Tensor] | None,
        probes: ProbePrompts,
        dtype: str,
        kernels: str,
    ) -> None:
        self.results: list[Check] = []
        outliers = (dtype, kernels) == ("int8", "bitsandbytes")
        self._tolerance = _OUTLIER_TOLERANCE if outliers else _TOLERANCE[dtype]
        self._expected: Tensor | None = None
        if reference is None:
            return
        try:
            self._expected = torch.cat([reference(t)[-_STEPS - 1 :].cpu() for t in probes.full])
        except MissingPackageError:
            raise
        except Exception as error:
            raise LoadError(f"The model's own forward fails: {summary(error)}") from error
        if not self._expected.amax(-1).isfinite().all():
            hint = " float16 may be overflowing: try bfloat16." if dtype == "float16" else ""
            raise LoadError(f"The model gives NaN or infinite logits on plain text.{hint}")
        self.note(Check("finite logits", True, "on plain text"))

    def verify(self, name: str, probe: Callable[[], Tensor]) -> Check:
        """`probe` gives what `ProbePrompts.run` does."""
        try:
            actual = probe()
            expected = actual if self._expected is None else self._expected[: len(actual)]
            kl = mean_kl(expected, actual)
            # Untrained weights give a flat distribution, in which any mistake looks small.
            spread = float(expected.nan_to_num(neginf=0).var(-1).mean())
            check = Check(name, kl <= self._tolerance * min(1, spread / 4), f"KL {kl:.1e}")
        except Exception as error:
            if is_device_lost(error):
                raise
            check = Check(name, False, summary(error))
        self.note(check)
        return check

    def note(self, check: Check) -> None:
        """A later result replaces an earlier one of its name."""
        if self._expected is not None:
            self.results = [*(r for r in self.results if r.name != check.name), check]


def compare(name: str, trial: Callable[[], str]) -> Check:
    """Try a fast piece beside its plain twin. `trial` raises, or says what it covered."""
    try:
        return Check(name, True, trial())
    except Exception as error:
        if is_device_lost(error):
            raise
        log.warning("Using the plain path, because %s failed: %s", name, summary(error))
        return Check(name, False, summary(error))


def mean_kl(expected: Tensor, actual: Tensor) -> float:
    """Mean over rows of KL(expected || actual), from logits. NaN if `actual` has any."""
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return float(torch.where(p > -torch.inf, p.exp() * (p - q), 0).sum(-1).mean())
