"""Verification runs a decoder spec beside the model's own code, and requires that they agree.

Every matrix of every layer must get the same input on both sides. The trials reach where a probe
of the real model would be blind:

- Large values show soft caps and clips.
- Round-robin routing puts every expert to use.
- A long synthetic KV cache shows sliding windows, and whatever starts at some position.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from worker.errors import summarize_error
from worker.model.spec import (
    Decoder,
    LinearAttention,
    MoE,
    QueryScale,
    UnsupportedError,
    find_parts,
)
from worker.model.tracing.driver import PROMPT_LENGTH, ForwardDriver
from worker.model.tracing.fitting import TOLERANCE
from worker.model.tracing.reference_tracer import ReferenceTracer
from worker.model.tracing.trace import LinearCall, Routing, Trace, calls_of_type
from worker.model.tracing.tracing_model import Analysis
from worker.model.tracing.trials import (
    AttentionOptions,
    Trial,
    require_trials_pass,
    with_best_options,
)

_HIGH_GAIN = 8.0
_EXTREME_GAIN = 3000.0
_HIGH_GAIN_TOLERANCE = 10 * TOLERANCE
# Two rules for choosing groups of experts often agree on a few tokens, but not on this many.
_GROUP_ROUTING_LENGTH = 32
# A chunked prefill is tried with this many new tokens, beside the single token of a decode.
_CHUNK_SIZE = 3
_SHORT_STEP_LENGTH = 14
# A threshold is also tried this many tokens later. Just past it, old LongRoPE code drops its cache.
_DISTANCE_PAST_THRESHOLD = 64
# RoPE angles in float32 may drift by this much for each position, if their frequencies differ in
# the last bit. The allowance stops growing, so that it never hides a real difference.
_DRIFT_PER_POSITION = 2e-7
_MAX_DRIFT = 3e-3


class _PlannedStep(NamedTuple):
    """A step is planned at the longest usable length that does not exceed `max_length`."""

    max_length: int
    num_new: int


class Verifier:
    """The verifier makes the trials for one tracing model, and declines a spec that fails one."""

    def __init__(self, driver: ForwardDriver) -> None:
        self._driver = driver
        self._constants = driver.tracing_model.tracker.constants
        self._reference = ReferenceTracer(driver)
        self._window_candidates: set[int] = set()

    def verify_trace(self, decoder: Decoder, trace: Trace) -> None:
        """Check a spec against the detailed trace that it was read from."""
        trace_spec = partial(
            self._reference.run_prompt, length=PROMPT_LENGTH, gain=trace.gain, routing="random"
        )
        require_trials_pass(decoder, [Trial("on short input", trace, trace_spec, TOLERANCE)])

    def verify_short_prompts(self, decoder: Decoder) -> Decoder:
        """Check a spec on values of all sizes, and return it with its soft caps and clips."""
        moes = [layer.moe for layer in decoder.layers if layer.moe]
        trials = [self._prompt_trial(_HIGH_GAIN)]
        if moes:
            trials.append(self._every_expert_trial(moes, gain=1.0, analysis="taint"))
            trials.append(self._every_expert_trial(moes, self._extreme_gain(), analysis="none"))
            if any(moe.groups for moe in moes):
                trials.append(self._prompt_trial(gain=1.0, length=_GROUP_ROUTING_LENGTH))
        else:
            trials.append(self._prompt_trial(gain=1.0))
            trials.append(self._prompt_trial(self._extreme_gain()))

        candidates = []
        for softcap in [0.0, *sorted(self._constants.softcaps)]:
            for clip_limit in [0.0, *sorted(self._constants.clip_limits)]:
                candidates.append(AttentionOptions(softcap=softcap, clip_qkv=clip_limit))
        decoder = with_best_options(decoder, trials, candidates)
        require_trials_pass(decoder, trials)
        # A lower limit on Mamba's time step changes too little for a trial to be sure of it.
        if find_parts(decoder, LinearAttention) and self._constants.clip_limits:
            limit = min(self._constants.clip_limits)
            raise UnsupportedError(f"it has recurrent layers, and clamps a value at {limit:g}")
        return decoder

    def verify_long_context(
        self,
        decoder: Decoder,
        context: int,
        declared_context: int,
        thresholds: Collection[int],
        query_scales: list[QueryScale],
    ) -> Decoder:
        """Check a spec on steps up to `context` tokens, and return it with its sliding windows.

        `thresholds` holds the lengths after which the code may act otherwise. Each one is tried on
        both sides. `query_scales` holds the candidates for a scale that depends on the position.
        """
        # This run gives the reference the keys and values that its synthetic KV caches repeat.
        self._reference.run_prompt(decoder, PROMPT_LENGTH, gain=1.0, routing="fixed")
        step_sizes = [1]
        if self._supports_chunks(decoder):
            step_sizes.append(_CHUNK_SIZE)
        plan = _plan_steps(context, declared_context, thresholds, step_sizes)
        # Past a threshold other code runs, which the taint analysis has not seen yet.
        analysis: Analysis = "taint" if thresholds else "none"
        trials = self._step_trials(plan, decoder, declared_context, analysis)

        candidates = []
        for window in [0, *sorted(self._window_candidates)]:
            for query_scale in [None, *query_scales]:
                candidates.append(AttentionOptions(sliding_window=window, query_scale=query_scale))
        decoder = with_best_options(decoder, trials, candidates)
        require_trials_pass(decoder, trials)

        cache_window = self._driver.cache_window or context
        has_window = any(attention.sliding_window for attention in decoder.attentions)
        if cache_window < context and not has_window:
            raise UnsupportedError("its KV cache has a sliding window, but its masks have none")
        return decoder

    def _extreme_gain(self) -> float:
        """Return a gain that drives values beyond every clip that the code has shown so far."""
        return max(_EXTREME_GAIN, 2 * max(self._constants.clip_limits, default=0))

    def _prompt_trial(
        self,
        gain: float,
        length: int = PROMPT_LENGTH,
        routing: Routing = "random",
        analysis: Analysis = "none",
    ) -> Trial:
        expected = self._driver.run_prompt(length, gain, routing, analysis)
        trace_spec = partial(self._reference.run_prompt, length=length, gain=gain, routing=routing)
        if gain == 1:
            return Trial("on short input", expected, trace_spec, TOLERANCE)
        return Trial("on large values", expected, trace_spec, _HIGH_GAIN_TOLERANCE)

    def _every_expert_trial(self, moes: list[MoE], gain: float, analysis: Analysis) -> Trial:
        """Return a trial on a prompt that is just long enough to route a token to each expert."""
        length = max(math.ceil(len(moe.experts) / moe.top_k) for moe in moes)
        trial = self._prompt_trial(gain, length, "round_robin", analysis)
        used = {call.projection for call in calls_of_type(LinearCall, trial.expected.calls())}
        for moe in moes:
            if not used.issuperset(expert.down for expert in moe.experts):
                raise UnsupportedError(f"it cannot make {moe.router.name} use every expert")
        return replace(trial, description=f"{trial.description}, with every expert in use")

    def _supports_chunks(self, decoder: Decoder) -> bool:
        """Return True if the code takes several tokens after a cache, and then matches the spec.

        Old code may take only one. Code that takes more must also agree on them in long sequences.
        """
        length = next(self._driver.step_lengths(2 * PROMPT_LENGTH, _CHUNK_SIZE))
        try:
            trial = self._step_trial(length, _CHUNK_SIZE, "taint")
            return max(trial.errors(decoder).values()) <= trial.tolerance
        except Exception:
            return False

    def _step_trials(
        self, plan: list[_PlannedStep], decoder: Decoder, declared_context: int, analysis: Analysis
    ) -> list[Trial]:
        trials = []
        for max_length, num_new in plan:
            length = next(self._driver.step_lengths(max_length, num_new), None)
            if length is None:
                continue
            try:
                trials.append(self._step_trial(length, num_new, analysis))
            except UnsupportedError:
                raise
            except Exception as error:
                # Past its declared context, code may simply run out of its table of RoPE angles.
                if length <= declared_context or decoder.position_embedding:
                    raise UnsupportedError(
                        f"its code cannot be tried at {length} tokens ({summarize_error(error)})"
                    ) from error
        return trials

    def _step_trial(self, length: int, num_new: int, analysis: Analysis) -> Trial:
        """Return a trial of one step after a synthetic KV cache, and note the windows it shows."""
        step = self._driver.run_step(length, num_new, analysis)
        if num_new == 1:
            # A window makes two edges: at the oldest key that is visible, and at the key before.
            edges = step.cache.observed_edges
            self._window_candidates |= {edge for edge in edges if edge + 1 in edges}
        trace_spec = partial(self._reference.run_step, step=step)
        tolerance = TOLERANCE + min(_DRIFT_PER_POSITION * length, _MAX_DRIFT)
        return Trial(f"at {length} tokens", step.trace, trace_spec, tolerance)


def _plan_steps(
    context: int, declared_context: int, thresholds: Collection[int], step_sizes: list[int]
) -> list[_PlannedStep]:
    """Return the steps to try, shortest first. `step_sizes` lists the numbers of new tokens."""
    steps = {_PlannedStep(context, 1), _PlannedStep(min(declared_context, context), 1)}
    # In a short sequence, the new token's own key and value have the most weight.
    steps.add(_PlannedStep(min(_SHORT_STEP_LENGTH, context), 1))
    for threshold in thresholds:
        for length in (threshold, threshold + _DISTANCE_PAST_THRESHOLD):
            steps.add(_PlannedStep(min(length, context), 1))
        for num_new in step_sizes:
            steps.add(_PlannedStep(threshold, num_new))
    # Attention within blocks looks like a sliding window where a block ends, and the context may
    # end at such a place. No block size divides a prime.
    prime_length = _largest_prime_up_to(context - context // 8)
    steps.add(_PlannedStep(prime_length, step_sizes[-1]))
    return sorted(steps)


def _largest_prime_up_to(limit: int) -> int:
    for number in range(limit, 2, -1):
        divisors = range(2, math.isqrt(number) + 1)
        if all(number % divisor != 0 for divisor in divisors):
            return number
    return 2
