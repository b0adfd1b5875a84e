"""This reader finds per-layer embeddings, and the sublayer in which each layer uses its part."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from worker.model import reference
from worker.model.spec import Activation, PerLayerEmbedding, PerLayerInput, UnsupportedError
from worker.model.tracing.fitting import LinearFit, best_candidate, fit_linear
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.norm import NormReader
from worker.model.tracing.readers.scales import read_scales
from worker.model.tracing.trace import Call, EmbeddingCall, LinearCall, NormCall


@dataclass(frozen=True)
class PerLayerReading:
    """A reading holds a layer's last sublayer, with the residual stream before it."""

    sublayer: PerLayerInput
    residual: Tensor
    earlier_calls: list[Call]


class PerLayerReader:
    """The reader is made from the calls before the first layer, and then reads each layer."""

    def __init__(
        self,
        config: ConfigValues,
        norm_reader: NormReader,
        lookup: EmbeddingCall,
        projection: LinearCall,
        norm: NormCall,
    ) -> None:
        self._config = config
        self._norm_reader = norm_reader
        self._lookup = lookup
        self._projection = projection
        self._norm = norm
        self._fit: LinearFit | None = None

    def read_layer(self, layer_index: int, calls: list[Call]) -> PerLayerReading:
        """Return the sublayer that made a layer's last three calls, or decline the model."""
        match calls:
            case [*earlier_calls, LinearCall() as gate, LinearCall() as out, NormCall() as norm]:
                pass
            case _:
                raise UnsupportedError(f"its layer {layer_index} uses no per-layer embedding")
        size = out.projection.in_features
        num_tokens = len(out.input)
        projected = self._norm.output.view(num_tokens, -1, size)[:, layer_index]
        looked_up = self._lookup.output.view(num_tokens, -1, size)[:, layer_index]

        def fit(activation: Activation) -> LinearFit:
            activated = reference.ACTIVATIONS[activation](gate.output)
            return fit_linear(out.input, [activated * projected, activated * looked_up])

        subject = f"the input of {out.projection.name}"
        activation = best_candidate(reference.ACTIVATIONS, lambda name: fit(name).error, subject)
        self._fit = fit(activation)
        post_norm = self._norm_reader.read(norm)
        sublayer = PerLayerInput(gate.projection, activation, out.projection, post_norm)
        return PerLayerReading(sublayer, gate.input, earlier_calls)

    def read_embedding(self, multipliers: Collection[float]) -> PerLayerEmbedding:
        """Return the embedding, whose scales show in the layers that have been read."""
        assert self._fit is not None
        scale, lookup_coefficient = self._fit.coefficients
        norm = self._norm_reader.read(self._norm)
        [projection_scale] = read_scales(
            self._config, self._norm.input, [self._projection.output], f"the input of {norm.name}"
        )
        return PerLayerEmbedding(
            table=self._lookup.table,
            table_scale=self._config.snap(lookup_coefficient / scale, 1, norm.group_size**0.5),
            projection=self._projection.projection,
            projection_scale=projection_scale,
            norm=norm,
            scale=self._config.snap(scale, 1, *multipliers),
        )
