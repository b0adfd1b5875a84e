"""The decoder reader turns a detailed trace into a decoder spec, over the fake weights."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from worker.model.spec import Decoder, UnsupportedError
from worker.model.tracing.fitting import LinearFit, best_candidate, fit_linear
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.layer import LayerReader
from worker.model.tracing.readers.norm import NormReader
from worker.model.tracing.readers.per_layer import PerLayerReader
from worker.model.tracing.readers.scales import SCALE_SNAP_TOLERANCE, read_scales
from worker.model.tracing.trace import (
    Call,
    EmbeddingCall,
    LinearCall,
    NormCall,
    Trace,
    calls_of_type,
)
from worker.model.tracing.tracing_model import TracingModel


@dataclass(frozen=True)
class _InputCalls:
    """These calls come before the first layer."""

    embeddings: list[EmbeddingCall]  # There is one of tokens, and perhaps one of positions.
    norm: NormCall | None


@dataclass(frozen=True)
class _OutputCalls:
    """These calls come after the last layer."""

    norm: NormCall | None
    lm_head: LinearCall


def read_decoder(tracing_model: TracingModel, config: ConfigValues, trace: Trace) -> Decoder:
    """Return a decoder spec that explains a detailed trace, or decline the model."""
    first_segment, *layer_segments, last_segment = trace.segments
    norm_reader = NormReader(config)
    per_layer_reader = None
    match first_segment:
        case [
            EmbeddingCall() as tokens,
            EmbeddingCall() as lookup,
            LinearCall() as projection,
            NormCall() as norm,
        ]:
            per_layer_reader = PerLayerReader(config, norm_reader, lookup, projection, norm)
            first_segment = [tokens]
    inputs = _input_calls(first_segment)
    outputs = _output_calls(last_segment)
    # Item `i` is the residual as it enters layer `i`, and the last item is the residual at the end.
    residuals = [_residual_at(segment, index) for index, segment in enumerate(trace.segments[1:])]
    tokens, positions = _token_and_position_embeddings(inputs.embeddings)
    softcaps = tracing_model.tracker.constants.softcaps
    logit_scale, logit_softcap = _read_logits(config, outputs.lm_head, trace.logits, softcaps)

    layer_reader = LayerReader(tracing_model, config, norm_reader, per_layer_reader)
    layers = []
    for index, calls in enumerate(layer_segments):
        layers.append(layer_reader.read(index, calls, residuals[index], residuals[index + 1]))
    final_norm = norm_reader.read_optional(outputs.norm)

    embedded = inputs.norm.input if inputs.norm else residuals[0]
    embedding_terms = [tokens.output]
    position_embedding = None
    first_position = 0
    if positions is not None:
        embedding_terms.append(positions.output)
        position_embedding = positions.table
        first_position = int(positions.ids[0])
    embedding_scale = read_scales(config, embedded, embedding_terms, "the first layer's input")[0]
    embedding_norm = norm_reader.read_optional(inputs.norm)

    final_scale = 1.0
    if outputs.norm is not None:
        [final_scale] = read_scales(
            config, outputs.lm_head.input, [outputs.norm.output], "the lm_head's input"
        )

    per_layer_embedding = None
    if per_layer_reader is not None:
        multipliers = tracing_model.tracker.constants.multipliers
        per_layer_embedding = per_layer_reader.read_embedding(multipliers)

    return Decoder(
        embedding=tokens.table,
        layers=tuple(layers),
        final_norm=final_norm,
        lm_head=outputs.lm_head.projection,
        embedding_scale=embedding_scale,
        position_embedding=position_embedding,
        first_position=first_position,
        embedding_norm=embedding_norm,
        final_scale=final_scale,
        logit_scale=logit_scale,
        logit_softcap=logit_softcap,
        per_layer_embedding=per_layer_embedding,
    )


def _input_calls(segment: list[Call]) -> _InputCalls:
    embeddings = calls_of_type(EmbeddingCall, segment)
    norms = calls_of_type(NormCall, segment)
    if len(embeddings) not in (1, 2) or len(norms) > 1 or calls_of_type(LinearCall, segment):
        raise UnsupportedError("the operations before its first layer are not supported")
    return _InputCalls(embeddings, norm=next(iter(norms), None))


def _output_calls(segment: list[Call]) -> _OutputCalls:
    linear_calls = calls_of_type(LinearCall, segment)
    norms = calls_of_type(NormCall, segment)
    if len(linear_calls) != 1 or len(norms) > 1:
        raise UnsupportedError("the operations after its last layer are not supported")
    return _OutputCalls(norm=next(iter(norms), None), lm_head=linear_calls[0])


def _residual_at(segment: list[Call], layer_index: int) -> Tensor:
    """Return the residual as a segment finds it, which is the input of its first norm or matrix."""
    if not segment or isinstance(segment[0], EmbeddingCall):
        raise UnsupportedError(f"its layer {layer_index} starts with neither a norm nor a matmul")
    residual = segment[0].input
    return residual.reshape(-1, residual.shape[-1])


def _token_and_position_embeddings(
    calls: list[EmbeddingCall],
) -> tuple[EmbeddingCall, EmbeddingCall | None]:
    """Tell the lookups apart. Positions count up by one, and the prompt's token ids do not."""
    positions = None
    for call in calls:
        if (call.ids.diff() == 1).all():
            positions = call
            break
    tokens = next(call for call in calls if call is not positions)
    return tokens, positions


def _read_logits(
    config: ConfigValues, lm_head: LinearCall, logits: Tensor, softcaps: Collection[float]
) -> tuple[float, float]:
    """Return the scale and the soft cap between the lm_head and the logits. A cap of 0 is none."""
    if logits.shape != lm_head.output.shape:
        raise UnsupportedError("its logits have another shape than the output of its lm_head")

    def fit_scale(softcap: float) -> LinearFit:
        uncapped = logits.double()
        if softcap:
            uncapped = torch.atanh(uncapped / softcap) * softcap
        return fit_linear(uncapped, [lm_head.output])

    softcap = best_candidate([0.0, *softcaps], lambda cap: fit_scale(cap).error, "the logits")
    [scale] = fit_scale(softcap).coefficients
    return config.snap(scale, 1, tolerance=SCALE_SNAP_TOLERANCE), softcap
