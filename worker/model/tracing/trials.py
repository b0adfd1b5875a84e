"""A trial compares a trace of the model's own code with a trace of a decoder spec.

Trials serve two purposes. They choose the attention options that the readers cannot see, and they
decide whether the spec is right.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypedDict

import torch

from worker.model.spec import Attention, Decoder, QueryScale, UnsupportedError
from worker.model.tracing.fitting import relative_error
from worker.model.tracing.trace import Trace


class AttentionOptions(TypedDict, total=False):
    """These fields of `Attention` show only on large values or in long sequences."""

    softcap: float
    clip_qkv: float
    sliding_window: int
    query_scale: QueryScale | None


@dataclass(frozen=True)
class Trial:
    """A trial holds one trace of the model's own code, and can repeat that run with any spec."""

    description: str  # This ends a reason for declining, as in "at 4096 tokens".
    expected: Trace
    trace_spec: Callable[[Decoder], Trace]
    tolerance: float

    def errors(self, decoder: Decoder) -> dict[str, float]:
        """Return the spec's relative error at each checked tensor, by a phrase that names it."""
        actual = self.trace_spec(decoder)
        actual_inputs = actual.inputs_by_name()
        missing = torch.empty(0)  # A matrix that the spec never used gets an infinite error.
        errors = {}
        for name, expected_input in self.expected.inputs_by_name().items():
            actual_input = actual_inputs.get(name, missing)
            errors[_input_of(name)] = relative_error(expected_input, actual_input)
        errors["the logits"] = relative_error(self.expected.logits, actual.logits)
        return errors


@dataclass(frozen=True, order=True)
class _Deviation:
    """A deviation is an error as a multiple of its trial's tolerance, so 1 or less passes."""

    ratio: float
    trial_description: str


def require_trials_pass(decoder: Decoder, trials: list[Trial]) -> None:
    """Decline the model if any tensor is outside the tolerance in any trial."""
    for tensor_name, deviation in _worst_deviations(decoder, trials).items():
        if deviation.ratio > 1:
            raise UnsupportedError(
                f"no supported part computes {tensor_name} {deviation.trial_description}"
            )


def with_best_options(
    decoder: Decoder, trials: list[Trial], candidates: list[AttentionOptions]
) -> Decoder:
    """Give each layer's attention the candidate that fits the trials best, or the first of equals.

    The first candidate must be the one that changes nothing. Fake weights keep one layer's error
    from reaching the next, so one run tries a candidate in all layers at once.
    """
    if len(candidates) <= 1:
        return decoder
    deviations_by_candidate = []
    for options in candidates:
        everywhere = with_options(decoder, [options] * len(decoder.layers))
        deviations_by_candidate.append(_worst_deviations(everywhere, trials))
    best_options = []
    for layer in decoder.layers:
        if not isinstance(layer.mixer, Attention):
            best_options.append(candidates[0])
            continue
        attention_output = _input_of(layer.mixer.out.name)
        ratios = [deviations[attention_output].ratio for deviations in deviations_by_candidate]
        best_options.append(candidates[ratios.index(min(ratios))])
    return with_options(decoder, best_options)


def with_options(decoder: Decoder, options_by_layer: list[AttentionOptions]) -> Decoder:
    """Return the decoder with the given options set on each layer's attention."""
    layers = []
    for layer, options in zip(decoder.layers, options_by_layer, strict=True):
        mixer = layer.mixer
        if isinstance(mixer, Attention):
            mixer = replace(mixer, **options)
        layers.append(replace(layer, mixer=mixer))
    return replace(decoder, layers=tuple(layers))


def _worst_deviations(decoder: Decoder, trials: list[Trial]) -> dict[str, _Deviation]:
    """Return each checked tensor's largest deviation over all the trials."""
    worst: dict[str, _Deviation] = {}
    for trial in trials:
        for tensor_name, error in trial.errors(decoder).items():
            deviation = _Deviation(error / trial.tolerance, trial.description)
            if tensor_name not in worst or deviation > worst[tensor_name]:
                worst[tensor_name] = deviation
    return worst


def _input_of(name: str) -> str:
    return f"the input of {name}"
