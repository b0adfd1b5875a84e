"""The layer reader finds how a mixer, a feed-forward part and their norms join the residual."""

from dataclasses import dataclass, replace

from torch import Tensor

from worker.model.spec import Layer, Residual, UnsupportedError, Vector
from worker.model.tracing.fitting import same_values
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.feed_forward import FeedForwardReader, FeedForwardReading
from worker.model.tracing.readers.mixer import MixerReader
from worker.model.tracing.readers.norm import NormReader, norm_with_input, norm_with_output
from worker.model.tracing.readers.per_layer import PerLayerReader
from worker.model.tracing.readers.scales import read_scales
from worker.model.tracing.trace import Call, LinearCall, NormCall, SkippedMoECall, calls_of_type
from worker.model.tracing.tracing_model import TracingModel

_ABSENT = Residual(pre_norm=None, post_norm=None)


@dataclass(frozen=True)
class _Branch:
    """A branch is one sublayer as the residual stream sees it."""

    pre_norm: NormCall | None
    post_norm: NormCall | None
    sublayer_input: Tensor
    sublayer_output: Tensor

    @property
    def input(self) -> Tensor:
        return self.pre_norm.input if self.pre_norm else self.sublayer_input

    @property
    def output(self) -> Tensor:
        return self.post_norm.output if self.post_norm else self.sublayer_output


class LayerReader:
    """One layer reader reads all of a model's layers, from the first to the last."""

    def __init__(
        self,
        tracing_model: TracingModel,
        config: ConfigValues,
        norm_reader: NormReader,
        per_layer_reader: PerLayerReader | None,
    ) -> None:
        self._tracing_model = tracing_model
        self._config = config
        self._norm_reader = norm_reader
        self._per_layer_reader = per_layer_reader
        self._mixer_reader = MixerReader(tracing_model, config, norm_reader)
        self._feed_forward_reader = FeedForwardReader(tracing_model, config, norm_reader)
        self._feed_forward_by_layer: dict[int, FeedForwardReading] = {}

    def read(
        self, layer_index: int, calls: list[Call], layer_input: Tensor, layer_output: Tensor
    ) -> Layer:
        """Return the layer that explains the calls and the change in the residual, or decline."""
        output_scale = self._find_output_scale(layer_index)
        if output_scale is not None:
            layer_output = layer_output / output_scale.values
        per_layer_input = None
        if self._per_layer_reader is not None:
            reading = self._per_layer_reader.read_layer(layer_index, calls)
            per_layer_input = reading.sublayer
            calls = reading.earlier_calls
            layer_output = reading.residual
        layer = self._read_sublayers(layer_index, calls, layer_input, layer_output)
        return replace(layer, per_layer_input=per_layer_input, output_scale=output_scale)

    def _find_output_scale(self, layer_index: int) -> Vector | None:
        """Return the layer's own parameter or buffer of one value, if it has one."""
        layer_name = f"{self._tracing_model.layers_name}.{layer_index}"
        for vector in self._tracing_model.vectors_in(layer_name):
            if len(vector.values) == 1:
                return vector
        return None

    def _read_sublayers(
        self, layer_index: int, calls: list[Call], layer_input: Tensor, layer_output: Tensor
    ) -> Layer:
        """Read the mixer and the feed-forward part. Each adds a multiple of its result."""
        # Each norm's role shows in which tensor it read or wrote.
        norm_calls = calls_of_type(NormCall, calls)
        residual_change = layer_output - layer_input
        branches: dict[str, _Branch] = {}

        mixer = self._mixer_reader.read(layer_index, calls)
        if mixer is not None:
            branches["mixer"] = _Branch(
                pre_norm=norm_with_output(mixer.first_call.input, norm_calls),
                post_norm=norm_with_input(mixer.out.output, norm_calls),
                sublayer_input=mixer.first_call.input,
                sublayer_output=mixer.out.output,
            )
            calls = calls[calls.index(mixer.out) + 1 :]

        feed_forward = None
        first_call = next((c for c in calls if isinstance(c, LinearCall | SkippedMoECall)), None)
        if first_call is not None:
            calls = calls[calls.index(first_call) :]
            other_terms = [branch.output for branch in branches.values()]
            feed_forward = self._read_feed_forward(layer_index, calls, residual_change, other_terms)
            branches["feed_forward"] = _Branch(
                pre_norm=norm_with_output(first_call.input, norm_calls),
                post_norm=calls[-1] if isinstance(calls[-1], NormCall) else None,
                sublayer_input=first_call.input,
                sublayer_output=feed_forward.output,
            )
        if not branches:
            raise UnsupportedError(f"its layer {layer_index} has no matmul")

        outputs = [branch.output for branch in branches.values()]
        scales = read_scales(
            self._config, residual_change, outputs, f"the sum in layer {layer_index}"
        )
        residuals = {}
        for (name, branch), scale in zip(branches.items(), scales, strict=True):
            residuals[name] = Residual(
                pre_norm=self._norm_reader.read_optional(branch.pre_norm),
                post_norm=self._norm_reader.read_optional(branch.post_norm),
                scale=scale,
            )
        # In a parallel layer, the feed-forward branch starts from the layer's input too.
        parallel = len(branches) == 2 and same_values(branches["feed_forward"].input, layer_input)
        return Layer(
            mixer=mixer.mixer if mixer else None,
            mixer_residual=residuals.get("mixer", _ABSENT),
            mlp=feed_forward.mlp if feed_forward else None,
            moe=feed_forward.moe if feed_forward else None,
            feed_forward_residual=residuals.get("feed_forward", _ABSENT),
            parallel=parallel,
        )

    def _read_feed_forward(
        self,
        layer_index: int,
        calls: list[Call],
        residual_change: Tensor,
        other_terms: list[Tensor],
    ) -> FeedForwardReading:
        """Read the calls from the feed-forward part's first matmul to the end of the layer."""
        match calls:
            case [SkippedMoECall() as skipped, *_]:
                reading = self._feed_forward_by_layer[skipped.representative.layer_index]
            case [*inner_calls, NormCall() as post_norm]:
                reading = self._feed_forward_reader.read(inner_calls, post_norm.input, [])
            case _:
                reading = self._feed_forward_reader.read(calls, residual_change, other_terms)
        self._feed_forward_by_layer[layer_index] = reading
        return reading
