"""Running a decoder's parts beside the twin, where a probe of the real model would be blind.

Every matrix of every layer must be given the same input on both sides: under loud noise, for caps
and clips; with every expert in use; and after a long past, for windows and for whatever starts at
some position.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from worker.errors import summary
from worker.model import reference
from worker.model.spec import Decoder, MoE, Norm, UnsupportedError, map_parts
from worker.model.tracing.fitting import CLOSE, error
from worker.model.tracing.stepping import PROMPT, Stepper
from worker.model.tracing.synthetic_cache import SyntheticPast
from worker.model.tracing.trace import Product, Repeat, Routing, Trace
from worker.model.tracing.tracing_model import Analysis

_LOUD = 8.0
_LOUDEST = 3000.0
_CHUNK = 3  # new tokens after a past, beside the single one of a decode
_BEYOND = 64  # tokens past a threshold; just past it, LongRoPE's old code drops its cache
# Float32 angles may differ by this much for each position, if their frequencies differ in the last
# bit. The allowance stops growing, so that it never hides a real difference.
_DRIFT = 2e-7
_MOST_DRIFT = 3e-3


@dataclass(frozen=True)
class _Trial:
    where: str
    theirs: Trace
    ours: Callable[[Decoder], Trace]
    tolerance: float

    def errors(self, decoder: Decoder) -> dict[str, float]:
        ours = self.ours(decoder)
        given, nothing = ours.inputs(), torch.empty(0)
        errors = {
            f"the input of {name}": error(x, given.get(name, nothing))
            for name, x in self.theirs.inputs().items()
        }
        return {**errors, "the logits": error(self.theirs.logits, ours.logits)}


class Prover:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._twin = stepper.twin
        self._short_cache: dict[int, tuple[Tensor, Tensor]] = {}  # our keys and values, by layer
        self._windows: set[int] = set()

    def confirm(self, decoder: Decoder, quiet: Trace) -> None:
        """Run the parts beside the forward that they were read from."""
        ours = partial(self._run, length=PROMPT, gain=quiet.gain, routing="random")
        _fitted(decoder, [_Trial("on short input", quiet, ours, CLOSE)], [])

    def prove_short(self, decoder: Decoder) -> Decoder:
        """Return the decoder with its caps and clips."""
        constants = self._twin.dataflow.constants
        mixtures = [layer.moe for layer in decoder.layers if layer.moe]
        trials = [self._short_trial(_LOUD, PROMPT, "random", "none")]
        if mixtures:
            trials.append(self._trial_of_every_expert(mixtures, 1.0, "taint"))
            trials.append(self._trial_of_every_expert(mixtures, self._loudest(), "none"))
        else:
            trials.append(self._short_trial(1.0, PROMPT, "random", "none"))
            trials.append(self._short_trial(self._loudest(), PROMPT, "random", "none"))
        caps = [0.0, *sorted(constants.soft_caps)]
        clips = [0.0, *sorted(constants.clips)]
        return _fitted(
            decoder, trials, [{"softcap": c, "clip_qkv": clip} for c in caps for clip in clips]
        )

    def prove_far(
        self, decoder: Decoder, context: int, declared: int, thresholds: Collection[int]
    ) -> Decoder:
        """Return the decoder with its windows. Each threshold is tried on both sides."""
        self._run(decoder, PROMPT, 1.0, "fixed")  # which fills `_short_cache`
        sizes = [1, _CHUNK] if self._takes_chunks(decoder) else [1]
        analysis: Analysis = "taint" if thresholds else "none"  # past one, other code runs
        edges = {declared, *thresholds}
        lengths = {context, *edges, *(threshold + _BEYOND for threshold in thresholds)}
        plan = [(min(length, context), 1) for length in lengths]
        plan += [(length, new) for length in thresholds for new in sizes]
        # Attention within blocks looks like a window where a block ends, as the context may.
        plan.append((_prime_below(context - context // 8), sizes[-1]))
        trials = list(self._far_trials(sorted(set(plan)), declared, decoder, analysis))
        windows = [{"sliding_window": window} for window in (0, *sorted(self._windows))]
        decoder = _fitted(decoder, trials, windows)
        cache_window = self._stepper.cache_window or context
        if cache_window < context and not any(
            layer.mixer.sliding_window for layer in decoder.layers
        ):
            raise UnsupportedError("its cache has a window that its masks do not")
        return decoder

    def _loudest(self) -> float:
        return max([_LOUDEST, *(2 * clip for clip in self._twin.dataflow.constants.clips)])

    def _short_trial(
        self, gain: float, length: int, routing: Routing, analysis: Analysis
    ) -> _Trial:
        theirs = self._stepper.short(gain, length, routing, analysis)
        ours = partial(self._run, length=length, gain=gain, routing=routing)
        if gain == 1:
            return _Trial("on short input", theirs, ours, CLOSE)
        return _Trial("on large values", theirs, ours, 10 * CLOSE)

    def _trial_of_every_expert(
        self, mixtures: list[MoE], gain: float, analysis: Analysis
    ) -> _Trial:
        length = max(math.ceil(len(experts.experts) / experts.top_k) for experts in mixtures)
        trial = self._short_trial(gain, length, "covering", analysis)
        used = {e.projection for e in trial.theirs.events() if isinstance(e, Product)}
        for experts in mixtures:
            if not used.issuperset(expert.down for expert in experts.experts):
                raise UnsupportedError(f"it cannot make {experts.router.name} use every expert")
        return replace(trial, where=f"{trial.where}, with every expert in use")

    def _takes_chunks(self, decoder: Decoder) -> bool:
        """Old code may take only one token after a past. If it takes more, they must agree too."""
        length = next(self._stepper.lengths_below(2 * PROMPT, _CHUNK))
        with contextlib.suppress(Exception):
            trial = self._far_trial(length, _CHUNK, "taint")
            return max(trial.errors(decoder).values()) <= trial.tolerance
        return False

    def _far_trials(
        self, plan: list[tuple[int, int]], declared: int, decoder: Decoder, analysis: Analysis
    ) -> Iterator[_Trial]:
        for limit, new in plan:
            if (length := next(self._stepper.lengths_below(limit, new), None)) is None:
                continue
            try:
                yield self._far_trial(length, new, analysis)
            except UnsupportedError:
                raise
            except Exception as problem:
                # Past its declared context, code may simply run out of its table of angles.
                if length <= declared or decoder.position_embedding:
                    raise UnsupportedError(
                        f"its code cannot be tried at {length} tokens ({summary(problem)})"
                    ) from problem

    def _far_trial(self, length: int, new: int, analysis: Analysis) -> _Trial:
        theirs, past, _ = self._stepper.step(length, new, analysis)
        if new == 1:  # a step in the mask bends it at the last key seen, and at the one before
            self._windows |= {edge for edge in past.edges if edge + 1 in past.edges}
        ours = partial(self._run, length=length, gain=1.0, routing="fixed", past=past)
        tolerance = CLOSE + min(_DRIFT * length, _MOST_DRIFT)
        return _Trial(f"at {length} tokens", theirs, ours, tolerance)

    def _run(
        self,
        decoder: Decoder,
        length: int,
        gain: float,
        routing: Routing,
        past: SyntheticPast | None = None,
    ) -> Trace:
        """Run our parts over the twin's planted matrices."""
        d = _with_louder_norms(decoder, gain) if gain > 1 else decoder
        start = length - past.new if past else 0
        positions = torch.arange(start, length)
        key_positions = past.keys if past else positions
        angles = torch.from_numpy(d.prompt_angles(start, length))
        repeats = {block.layer: (block, first) for block, first in self._twin.repeats.items()}
        outputs: dict[int, Tensor] = {}

        def attend(index: int, projected: list[Tensor]) -> Tensor:
            a = d.layers[index].mixer
            q, k, v = reference.rotated_heads(a, projected, reference.layer_angles(d, a, angles))
            if gain == 1 and not past:
                self._short_cache[index] = k, v
            if past:
                k = torch.cat([past.values(self._short_cache[index][0], 0), k])
                v = torch.cat([past.values(self._short_cache[index][1], 0), v])
            mask = reference.mask_of_keys(a, positions[None], key_positions, q.dtype)
            return reference.attend_to(a, q, k[None], v[None], mask)

        def feed(index: int, x: Tensor) -> Tensor:
            if index in repeats:
                block, original = repeats[index]
                self._twin.trace.add(Repeat(block, original, x))
                return outputs[original.layer]
            outputs[index] = reference.feed_forward(d.layers[index], x, reference.PLAIN)
            return outputs[index]

        def forward() -> Tensor:
            tokens = torch.tensor(self._stepper.tokens(start, length))
            hidden = reference.hidden_states(d, tokens, positions, attend, feed=feed)
            return reference.logits(d, hidden[-1:] if past else hidden)

        return self._twin.record(forward, gain, routing)


def _with_louder_norms(decoder: Decoder, gain: float) -> Decoder:
    def louder(norm: Norm) -> Norm:
        bias = None if norm.bias is None else norm.bias * gain
        return replace(norm, weight=norm.weight * gain, bias=bias)

    return map_parts(decoder, Norm, louder)


def _prime_below(limit: int) -> int:
    for number in range(limit, 2, -1):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            return number
    return 2


def _with_options(decoder: Decoder, options: list[dict[str, Any]]) -> Decoder:
    """Return the decoder with one option applied to each layer's attention."""
    changed = [
        replace(layer, mixer=replace(layer.mixer, **option))
        for layer, option in zip(decoder.layers, options, strict=True)
    ]
    return replace(decoder, layers=tuple(changed))


def _fitted(decoder: Decoder, trials: list[_Trial], options: list[dict[str, Any]]) -> Decoder:
    """Give each layer's attention the option that fits it best. Then every trial must pass."""
    if len(options) > 1:
        depth = len(decoder.layers)
        misses = [_worst(_with_options(decoder, [option] * depth), trials) for option in options]
        chosen = []
        for layer in decoder.layers:
            name = f"the input of {layer.mixer.out.name}"
            own = [miss[name][0] for miss in misses]
            chosen.append(options[own.index(min(own))])
        decoder = _with_options(decoder, chosen)
    for name, (excess, where) in _worst(decoder, trials).items():
        if excess > 1:
            raise UnsupportedError(f"it has no part that computes {name} {where}")
    return decoder


def _worst(decoder: Decoder, trials: list[_Trial]) -> dict[str, tuple[float, str]]:
    """Return each input's largest error, as a multiple of the tolerance, and its trial."""
    worst: dict[str, tuple[float, str]] = {}
    for trial in trials:
        for name, distance in trial.errors(decoder).items():
            worst[name] = max(worst.get(name, (0, "")), (distance / trial.tolerance, trial.where))
    return worst
