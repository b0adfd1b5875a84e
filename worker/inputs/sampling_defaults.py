"""This module fills in the sampling parameters that a request leaves out."""

from typing import TypeVar

from worker.request_types.generation import GenerationRequest, SamplingFields
from worker.request_types.json_values import Json
from worker.sampling.params import SamplingParams

_TRANSFORMERS_DEFAULT_TOP_K = 50

T = TypeVar("T", int, float)


def resolve_sampling_params(request: GenerationRequest, generation_config: Json) -> SamplingParams:
    """Return the request's sampling parameters.

    One that is left out comes from the checkpoint's generation config, or else has no effect.
    """
    fields = request.sampling_fields
    do_sample = fields.do_sample is not False
    defaults = generation_config
    if request.use_glm_voice_defaults:
        # GLM-4-Voice's server passes `generate` a temperature and top_p of its own, both 1. It
        # leaves only do_sample, top_k and repetition_penalty to the checkpoint.
        if not _asks_for_sampling(fields) and not generation_config.get("do_sample"):
            do_sample = False
        defaults = {
            "top_k": generation_config.get("top_k", _TRANSFORMERS_DEFAULT_TOP_K),
            "repetition_penalty": generation_config.get("repetition_penalty"),
        }

    temperature = 0.0
    if do_sample:
        temperature = _first_given(fields.temperature, defaults.get("temperature"), neutral=1.0)
    return SamplingParams(
        temperature=temperature,
        top_p=_first_given(fields.top_p, defaults.get("top_p"), neutral=1.0),
        top_k=_first_given(fields.top_k, defaults.get("top_k"), neutral=0),
        min_p=_first_given(fields.min_p, defaults.get("min_p"), neutral=0.0),
        repetition_penalty=_first_given(
            fields.repetition_penalty, defaults.get("repetition_penalty"), neutral=1.0
        ),
        presence_penalty=fields.presence_penalty,
        frequency_penalty=fields.frequency_penalty,
        logit_bias=fields.logit_bias,
    )


def _asks_for_sampling(fields: SamplingFields) -> bool:
    """Return True if the request sets do_sample, or a field that matters only when sampling."""
    if fields.do_sample:
        return True
    sampling_only = (fields.temperature, fields.top_p, fields.top_k, fields.min_p, fields.seed)
    return any(value is not None for value in sampling_only)


def _first_given(requested: T | None, checkpoint_default: T | None, *, neutral: T) -> T:
    if requested is not None:
        return requested
    if checkpoint_default is not None:
        return checkpoint_default
    return neutral
