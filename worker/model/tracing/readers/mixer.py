"""The mixer is the part of a layer that mixes information between tokens.

`MixerReader.read` is the only place that decides which calls of a layer belong to its mixer, and
which kind of mixer they form.
"""

from dataclasses import dataclass

from worker.model.spec import Mixer, UnsupportedError
from worker.model.tracing.fitting import same_values
from worker.model.tracing.readers.attention import AttentionReader
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.latent import LatentReader, is_latent_attention
from worker.model.tracing.readers.mlp import MLPReader
from worker.model.tracing.readers.norm import NormReader
from worker.model.tracing.readers.positions import PositionCandidates
from worker.model.tracing.readers.recurrent import RecurrentCalls, RecurrentReader, find_conv
from worker.model.tracing.trace import Call, LinearCall, NormCall, calls_of_type
from worker.model.tracing.tracing_model import TracingModel

_MAX_INPUT_CALLS = 4


@dataclass(frozen=True)
class MixerReading:
    """A reading holds a mixer, with the first and the last of its linear calls."""

    mixer: Mixer
    first_call: LinearCall
    out: LinearCall


class MixerReader:
    """The mixer reader passes each layer to the reader for its kind of mixer."""

    def __init__(
        self, tracing_model: TracingModel, config: ConfigValues, norm_reader: NormReader
    ) -> None:
        constants = tracing_model.tracker.constants
        positions = PositionCandidates(config, constants.rotary_bases)
        self._tracing_model = tracing_model
        self._norm_reader = norm_reader
        self._mlp_reader = MLPReader(constants)
        self._attention_reader = AttentionReader(config, positions)
        self._latent_reader = LatentReader(norm_reader, positions, constants.multipliers)
        self._recurrent_reader = RecurrentReader()

    def read(self, layer_index: int, calls: list[Call]) -> MixerReading | None:
        """Return the mixer that a layer's calls begin with, or decline the model.

        The result is None if the layer has only a feed-forward part.
        """
        linear_calls = calls_of_type(LinearCall, calls)
        if not linear_calls or self._mlp_reader.explains(linear_calls):
            return None
        first = linear_calls[0]
        # For the weight `model.layers.0.self_attn.q_proj.weight`, this is the module `self_attn`.
        module_name = first.projection.name.rsplit(".", 2)[0]
        module_calls = [c for c in linear_calls if c.projection.name.startswith(f"{module_name}.")]
        module_norms = _norms_between(first, module_calls[-1], calls)
        if is_latent_attention(module_calls, module_norms):
            latent = self._latent_reader.read(module_calls, module_norms)
            return MixerReading(latent, first, module_calls[-1])

        # Every other mixer multiplies its input by a few matrices, and then its result by one more.
        num_inputs = _first_with_another_input(linear_calls)
        if any(call.expert is not None for call in linear_calls[: num_inputs + 1]):
            return None
        if num_inputs > _MAX_INPUT_CALLS or num_inputs == len(linear_calls):
            raise UnsupportedError(f"its layer {layer_index} starts with no supported mixer")
        inputs = linear_calls[:num_inputs]
        out = linear_calls[num_inputs]
        norms = [self._norm_reader.read(call) for call in _norms_between(first, out, calls)]
        module = self._tracing_model.model.get_submodule(module_name)
        vectors = self._tracing_model.vectors_in(module_name, buffers=False)
        mixer: Mixer
        if conv := find_conv(module_name, module):
            mixer = self._recurrent_reader.read(RecurrentCalls(inputs, norms, out, conv, vectors))
        else:
            mixer = self._attention_reader.read(layer_index, inputs, norms, out, vectors)
        return MixerReading(mixer, first, out)


def _norms_between(first: LinearCall, last: LinearCall, calls: list[Call]) -> list[NormCall]:
    return calls_of_type(NormCall, calls[calls.index(first) : calls.index(last)])


def _first_with_another_input(calls: list[LinearCall]) -> int:
    """Return the index of the first call that has another input, or else the count."""
    for index, call in enumerate(calls):
        if not same_values(call.input, calls[0].input):
            return index
    return len(calls)
