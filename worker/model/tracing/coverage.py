"""These checks decline a model if its decoder spec leaves out something that the model has."""

from dataclasses import replace

from worker.model.spec import (
    Attention,
    Decoder,
    Norm,
    Projection,
    UnsupportedError,
    Vector,
    find_parts,
)
from worker.model.tracing.tracing_model import TracingModel


def require_every_parameter_used(
    tracing_model: TracingModel, decoder: Decoder, *, is_multimodal: bool
) -> None:
    """Decline the model if its language model has a parameter that no part of the spec uses."""
    # Towers for images or sound lie outside the language model, and text does not reach them.
    language_model_prefix = ""
    if is_multimodal:
        language_model_prefix = tracing_model.layers_name.rpartition(".")[0]

    # A skipped MoE block shares its representative's parts, so those need only one visit.
    skipped_blocks = tracing_model.moe_skipper.skipped
    layers = list(decoder.layers)
    for block in skipped_blocks:
        layers[block.layer_index] = replace(layers[block.layer_index], moe=None)
    used_names = _parameter_names(replace(decoder, layers=tuple(layers)))

    skipped_prefixes = tuple(f"{block.name}." for block in skipped_blocks)
    for name, _ in tracing_model.model.named_parameters():
        if not name.startswith(language_model_prefix) or name.startswith(skipped_prefixes):
            continue
        if name not in used_names:
            raise UnsupportedError(f"no supported part uses the parameter {name}")


def require_original_context_explained(
    decoder: Decoder, context: int, original_context: int | None
) -> None:
    """Decline the model if its config has an original context, and no RoPE in the spec uses it.

    Code may choose its angles once, by the length of the prompt. No step after a cache shows that.
    """
    if not original_context or original_context >= context:
        return
    if not any(rotary.original_context for rotary in decoder.rotaries):
        raise UnsupportedError(
            f"its behavior changes in an unsupported way past {original_context} tokens, "
            f"which --max-model-len {original_context} would avoid"
        )


def require_shared_windows_agree(decoder: Decoder) -> None:
    """Decline the model if a layer shares the KV cache of one that keeps other positions."""
    for attention in decoder.attentions:
        if attention.kv_source is None:
            continue
        source = decoder.layers[attention.kv_source].mixer
        if not isinstance(source, Attention) or source.sliding_window != attention.sliding_window:
            raise UnsupportedError("its layers share a KV cache, but not a sliding window")


def _parameter_names(decoder: Decoder) -> set[str]:
    """Return the names of the parameters that the decoder's parts account for."""
    names = set()
    for projection in find_parts(decoder, Projection):
        names.add(projection.name)
        if projection.bias is not None:
            names.add(projection.bias_name)
    for vector in find_parts(decoder, Vector):
        names.add(vector.name)
    for norm in find_parts(decoder, Norm):
        names.add(f"{norm.name}.weight")
        names.add(f"{norm.name}.bias")
    return names
