"""The layer reader finds how a mixer, a feed-forward part and their norms join the residual."""

from torch import Tensor

from worker.model.spec import Layer, Residual
from worker.model.tracing.fitting import same_values
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.feed_forward import FeedForwardReader, FeedForwardReading
from worker.model.tracing.readers.mixer import MixerReader
from worker.model.tracing.readers.norm import NormReader
from worker.model.tracing.readers.scales import read_scales
from worker.model.tracing.trace import Call, NormCall, SkippedMoECall, calls_of_type
from worker.model.tracing.tracing_model import TracingModel


class LayerReader:
    """One layer reader reads all of a model's layers, from the first to the last."""

    def __init__(
        self, tracing_model: TracingModel, config: ConfigValues, norm_reader: NormReader
    ) -> None:
        self._config = config
        self._norm_reader = norm_reader
        rotary_bases = tracing_model.tracker.constants.rotary_bases
        self._mixer_reader = MixerReader(config, norm_reader, rotary_bases)
        self._feed_forward_reader = FeedForwardReader(tracing_model, config)
        self._feed_forward_by_layer: dict[int, FeedForwardReading] = {}

    def read(
        self, layer_index: int, calls: list[Call], layer_input: Tensor, layer_output: Tensor
    ) -> Layer:
        """Return the layer that explains the calls and the change in the residual, or decline."""
        mixer = self._mixer_reader.read(layer_index, calls)
        skipped_moe_calls = calls_of_type(SkippedMoECall, calls)
        if skipped_moe_calls:
            feed_forward_input = skipped_moe_calls[0].input
        else:
            feed_forward_input = mixer.feed_forward_calls[0].input

        # Each norm's role shows in which tensor it read or wrote.
        norm_calls = calls_of_type(NormCall, calls)
        mixer_pre_norm = _norm_with_output(mixer.input, norm_calls)
        mixer_post_norm = _norm_with_input(mixer.output, norm_calls)
        feed_forward_pre_norm = _norm_with_output(feed_forward_input, norm_calls)
        feed_forward_post_norm = calls[-1] if isinstance(calls[-1], NormCall) else None

        # The layer adds a multiple of each branch's result to the residual.
        residual_change = layer_output - layer_input
        mixer_result = mixer_post_norm.output if mixer_post_norm else mixer.output
        if skipped_moe_calls:
            representative = skipped_moe_calls[0].representative
            feed_forward = self._feed_forward_by_layer[representative.layer_index]
        elif feed_forward_post_norm:
            feed_forward = self._feed_forward_reader.read(
                mixer.feed_forward_calls, total=feed_forward_post_norm.input, other_terms=[]
            )
        else:
            feed_forward = self._feed_forward_reader.read(
                mixer.feed_forward_calls, total=residual_change, other_terms=[mixer_result]
            )
        self._feed_forward_by_layer[layer_index] = feed_forward
        feed_forward_result = feed_forward.output
        if feed_forward_post_norm:
            feed_forward_result = feed_forward_post_norm.output
        mixer_scale, feed_forward_scale = read_scales(
            self._config, residual_change, [mixer_result, feed_forward_result], layer_index
        )

        # In a parallel layer, the feed-forward branch starts from the layer's input too.
        branch_input = feed_forward_pre_norm.input if feed_forward_pre_norm else feed_forward_input
        return Layer(
            mixer=mixer.mixer,
            mixer_residual=self._read_residual(mixer_pre_norm, mixer_post_norm, mixer_scale),
            mlp=feed_forward.mlp,
            moe=feed_forward.moe,
            feed_forward_residual=self._read_residual(
                feed_forward_pre_norm, feed_forward_post_norm, feed_forward_scale
            ),
            parallel=same_values(branch_input, layer_input),
        )

    def _read_residual(
        self, pre_norm: NormCall | None, post_norm: NormCall | None, scale: float
    ) -> Residual:
        return Residual(
            pre_norm=self._norm_reader.read_optional(pre_norm),
            post_norm=self._norm_reader.read_optional(post_norm),
            scale=scale,
        )


def _norm_with_output(output: Tensor, calls: list[NormCall]) -> NormCall | None:
    for call in calls:
        if same_values(call.output, output):
            return call
    return None


def _norm_with_input(norm_input: Tensor, calls: list[NormCall]) -> NormCall | None:
    for call in calls:
        if same_values(call.input, norm_input):
            return call
    return None
