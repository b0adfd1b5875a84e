"""Start-up checks: each faster path must give the distribution of the model's plain forward."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from worker.engine.pages import pages_for
from worker.engine.sequence import Sequence
from worker.engine.step import Chunk, Runner
from worker.errors import LoadError, MissingPackageError, is_device_lost, summary
from worker.intake.codec import Codec
from worker.runners.generic.model_calls import ModelCalls

_TEXT = (
    "The old well behind the farm has never run dry, not even in the hottest summer that anyone "
    "in the village can remember. Children drop stones into it and count the seconds."
)
_STEPS = 4  # decode steps of each probe

# Mean KL in nats. docs/models.md has what healthy models measure.
_TOLERANCE = {"float32": 1e-5, "float16": 0.01, "bfloat16": 0.035, "int8": 0.035, "int4": 0.035}
_OUTLIER_TOLERANCE = 0.1  # bitsandbytes' int8 rounds differently for each set of rows


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


class Probes:
    """Two prompts of different lengths, each with a few tokens to follow it."""

    def __init__(self, codec: Codec, limit: int) -> None:
        # Through the tokenizer: some models fail without the special tokens that it adds.
        framed, text = codec.encode(_TEXT, True), codec.encode(_TEXT, False)
        at = next((i for i in range(len(framed)) if framed[i : i + len(text)] == text), 0)
        self._before, self._after = framed[:at], framed[at + len(text) :]
        # A tokenizer may know more tokens than the model does.
        self._text = [token % codec.vocabulary for token in text] * 40
        size = max(4, min(20, limit - _STEPS - len(self._before) - len(self._after)))
        self.prompts = [self.prompt(size), self.prompt(max(1, size // 4))]
        self.full = [
            self.prompts[0] + self._text[size : size + _STEPS],
            self.prompts[1] + self._text[max(1, size // 4) :][:_STEPS],
        ]

    def prompt(self, size: int) -> list[int]:
        return self._before + self._text[:size] + self._after


class Checker:
    def __init__(self, calls: ModelCalls, probes: Probes, dtype: str, kernels: str) -> None:
        self.results: list[Check] = []
        self._probes = probes
        outliers = (dtype, kernels) == ("int8", "bitsandbytes")
        self._tolerance = _OUTLIER_TOLERANCE if outliers else _TOLERANCE[dtype]
        try:
            self._expected = [
                calls.reference(tokens)[-_STEPS - 1 :].cpu() for tokens in probes.full
            ]
        except MissingPackageError:
            raise
        except Exception as error:
            raise LoadError(f"The model's own forward fails: {summary(error)}") from error
        if not all(logits.amax(-1).isfinite().all() for logits in self._expected):
            hint = " float16 may be overflowing: try bfloat16." if dtype == "float16" else ""
            raise LoadError(f"The model gives NaN or infinite logits on plain text.{hint}")
        self.results.append(Check("finite logits", True, "on plain text"))

    def verify(
        self, name: str, build: Callable[[], Runner], together: bool, chunked: bool = False
    ) -> bool:
        """Run the probes through a runner. A later result replaces an earlier one of its name."""
        try:
            actual = _run(build(), self._probes, together, chunked)
            expected = torch.cat(self._expected[: len(actual)])
            kl = mean_kl(expected, torch.cat(actual))
            # Untrained weights give a flat distribution, in which any mistake looks small.
            spread = float(expected.nan_to_num(neginf=0).var(-1).mean())
            passed, detail = kl <= self._tolerance * min(1, spread / 4), f"KL {kl:.1e}"
        except Exception as error:
            if is_device_lost(error):
                raise
            passed, detail = False, summary(error)
        self.results = [r for r in self.results if r.name != name] + [Check(name, passed, detail)]
        return passed


def runs_without_error(build: Callable[[], Runner], probes: Probes, together: bool) -> bool:
    """What is left of a check when the checks are turned off."""
    try:
        _run(build(), probes, together, chunked=False)
    except Exception:
        return False
    return True


def _run(runner: Runner, probes: Probes, together: bool, chunked: bool) -> list[Tensor]:
    count = 2 if together else 1
    full = probes.full[:count]
    sequences = [Sequence(list(prompt)) for prompt in probes.prompts[:count]]
    first_page = 0
    for sequence, tokens in zip(sequences, full, strict=True):
        sequence.pages = list(range(first_page, first_page + pages_for(len(tokens))))
        first_page += len(sequence.pages)
    if chunked:
        sequences[0].computed = len(sequences[0].tokens) // 2
        runner.run([Chunk(sequences[0], 0, sequences[0].computed)], lambda *_: None)
    steps = []
    for _ in range(_STEPS + 1):
        chunks = [Chunk(s, s.computed, len(s.tokens)) for s in sequences]
        steps.append(np.stack(runner.run(chunks, lambda *_: None)))
        for sequence, tokens in zip(sequences, full, strict=True):
            sequence.computed = len(sequence.tokens)
            sequence.tokens = tokens[: sequence.computed + 1]
    for sequence in sequences:
        runner.forget(sequence)
    return list(torch.from_numpy(np.stack(steps, 1)))


def mean_kl(expected: Tensor, actual: Tensor) -> float:
    """Mean over rows of KL(expected || actual), from logits. NaN if `actual` has any."""
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return float(torch.where(p > -torch.inf, p.exp() * (p - q), 0).sum(-1).mean())
