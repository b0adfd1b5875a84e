"""This module goes from a loaded model to a verified decoder spec over its weights.

The package's docstring explains the method.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedConfig

from worker.errors import summarize_error
from worker.loading.introspection import (
    CausalModel,
    declared_context,
    find_embedding,
    has_custom_code,
    original_context,
)
from worker.loading.model import LoadedModel
from worker.model.spec import Decoder, UnsupportedError
from worker.model.spec.serialization import decoder_from_json, decoder_to_json
from worker.model.tracing.binding import bind_weights, without_fake_weights
from worker.model.tracing.code_profile import CodeProfile, profile_code
from worker.model.tracing.coverage import (
    require_every_parameter_used,
    require_original_context_explained,
    require_shared_windows_agree,
)
from worker.model.tracing.driver import PROMPT_LENGTH, ForwardDriver
from worker.model.tracing.expansion import with_skipped_moe_blocks, with_verified_options
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.decoder import read_decoder
from worker.model.tracing.readers.positions import query_scale_candidates
from worker.model.tracing.tracing_model import TracingModel
from worker.model.tracing.verification import Verifier

log = logging.getLogger(__name__)

# The readers' trace has this gain, which keeps its values below any soft cap or clip.
_READING_GAIN = 0.25


def find_structure(
    loaded: LoadedModel, new_cache: Callable[[], object], token_ids: list[int], context: int
) -> tuple[Decoder, str]:
    """Return a verified decoder spec over the model's weights, and a phrase on how it was tried.

    If there is none, `UnsupportedError` says why. `trace_structure` describes the arguments.
    """
    try:
        decoder = _cached_or_traced(loaded, new_cache, token_ids, context)
        detail = f"in every kind of layer, on large values and at {context} tokens"
        return bind_weights(decoder, loaded.model), detail
    except UnsupportedError:
        raise
    except Exception as error:
        log.debug("Finding the structure failed", exc_info=True)
        raise UnsupportedError(
            f"its forward cannot be traced with fake weights ({summarize_error(error)})"
        ) from error


def _cached_or_traced(
    loaded: LoadedModel, new_cache: Callable[[], object], token_ids: list[int], context: int
) -> Decoder:
    """Return a spec that is not bound yet. Only one that has been verified is ever cached."""
    trace = partial(trace_structure, loaded.model, loaded.config, new_cache, token_ids, context)
    if loaded.cache is None:
        return trace()
    vocab_size = len(find_embedding(loaded.model).weight)  # An adapter may have added tokens.
    name = loaded.cache.entry_name("structure", token_ids, context, vocab_size)
    if cached := loaded.cache.store.read_json(name):
        return decoder_from_json(cached)
    decoder = trace()
    with suppress(TypeError):  # Custom code may put anything in its RoPE's parameters.
        encoded = decoder_to_json(without_fake_weights(decoder, loaded.model))
        loaded.cache.store.write_json(name, encoded)
    return decoder


def trace_structure(
    model: CausalModel,
    config: PreTrainedConfig,
    new_cache: Callable[[], object],
    token_ids: list[int],
    context: int,
) -> Decoder:
    """Return a verified decoder spec over fake weights, which are named like the model's own.

    No real weight is read. `new_cache` makes an empty cache for the model's code, `token_ids` is
    a short prompt of ordinary tokens, and `context` is the longest sequence that will be served.
    """
    config_values = ConfigValues(config)
    tracing_model = TracingModel(model, config, torch.float32)
    driver = ForwardDriver(tracing_model, new_cache, token_ids)

    # Read a spec from one trace of all the layers.
    trace = driver.run_prompt(PROMPT_LENGTH, _READING_GAIN, routing="random", analysis="taint")
    decoder = read_decoder(tracing_model, config_values, trace)
    require_every_parameter_used(tracing_model, decoder, is_multimodal=config_values.is_multimodal)
    text_config = config_values.text_config
    require_original_context_explained(decoder, context, original_context(text_config))
    driver.avoid_head_counts(decoder)

    # Verify it on short prompts. From here on, the layers that add nothing new are left out.
    verifier = Verifier(driver)
    num_layers = tracing_model.drop_redundant_layers()
    shortened = replace(decoder, layers=decoder.layers[:num_layers])
    shortened = verifier.verify_short_prompts(shortened)

    # Profile the code in float32. Custom code is also profiled in the dtype that it is served in.
    float32_profile = profile_code(driver)
    profiles = [float32_profile]
    served_dtype = find_embedding(model).weight.dtype
    if served_dtype in (torch.float16, torch.bfloat16) and has_custom_code(model):
        served_model = TracingModel(model, config, served_dtype)
        served_model.weights.router_top_k = tracing_model.weights.router_top_k
        served_driver = ForwardDriver(served_model, new_cache, token_ids)
        served_driver.avoid_head_counts(decoder)
        served_profile = profile_code(served_driver)
        float32_profile.require_same_arithmetic(served_profile, served_dtype)
        profiles.append(served_profile)

    shortened = _verify_all_lengths(verifier, shortened, profiles, context, config_values)

    # Extend the result to all the layers, and check that against the first trace.
    decoder = with_verified_options(decoder, shortened, tracing_model.representative_layers)
    verifier.verify_trace(decoder, trace)
    require_shared_windows_agree(decoder)
    return with_skipped_moe_blocks(decoder, tracing_model.moe_skipper.skipped)


def _verify_all_lengths(
    verifier: Verifier,
    decoder: Decoder,
    profiles: list[CodeProfile],
    context: int,
    config: ConfigValues,
) -> Decoder:
    """Try the spec in long sequences, and require that it explains every length threshold.

    The first profile is the one in float32. The result is the spec with its sliding windows.
    """
    declared = declared_context(config.text_config)
    query_scales = query_scale_candidates(config)
    long_lengths = range(PROMPT_LENGTH + 1, context)
    thresholds = {rotary.original_context or 0 for rotary in decoder.rotaries}
    thresholds |= {threshold.length - 1 for threshold in profiles[0].python_thresholds}
    thresholds |= {query_scale.period for query_scale in query_scales}
    thresholds = {length for length in thresholds if length in long_lengths}
    decoder = verifier.verify_long_context(
        decoder, context, declared or context, thresholds, query_scales
    )
    for profile in profiles:
        profile.require_thresholds_explained(decoder, long_lengths, declared)
    return decoder
