"""The mixer is the part of a layer that mixes information between tokens.

`MixerReader.read` is the only place that decides which calls of a layer belong to its mixer, and
which kind of mixer they form. A new kind, such as a recurrent one, gets a reader that is called
from there.
"""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from worker.model.spec import Mixer, UnsupportedError
from worker.model.tracing.fitting import same_values
from worker.model.tracing.readers.attention import AttentionCalls, AttentionReader
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.norm import NormReader
from worker.model.tracing.trace import Call, LinearCall, NormCall, SkippedMoECall, calls_of_type

_MAX_QKV_CALLS = 3
_MIN_FEED_FORWARD_CALLS = 2


@dataclass(frozen=True)
class MixerReading:
    """A reading holds a mixer, and all that the layer reader needs to know of its calls."""

    mixer: Mixer
    input: Tensor
    output: Tensor
    # These linear calls come after the mixer. There are none if a MoE block was skipped.
    feed_forward_calls: list[LinearCall]


class MixerReader:
    """The mixer reader passes each layer to the reader for its kind of mixer."""

    def __init__(
        self, config: ConfigValues, norm_reader: NormReader, rotary_bases: Collection[float]
    ) -> None:
        self._norm_reader = norm_reader
        self._attention_reader = AttentionReader(config, rotary_bases)

    def read(self, layer_index: int, calls: list[Call]) -> MixerReading:
        """Return the mixer that a layer's calls begin with, or decline the model."""
        reading = self._read_attention(calls)
        if reading is None:
            raise UnsupportedError(
                f"layer {layer_index} is not attention and then a feed-forward part"
            )
        return reading

    def _read_attention(self, calls: list[Call]) -> MixerReading | None:
        """Read a layer whose linear calls are QKV, an output projection and a feed-forward part.

        The result is None if the calls do not have that form.
        """
        linear_calls = calls_of_type(LinearCall, calls)
        num_qkv_calls = _first_with_another_input(linear_calls)
        if num_qkv_calls is None or not 1 <= num_qkv_calls <= _MAX_QKV_CALLS:
            return None
        qkv = linear_calls[:num_qkv_calls]
        out, *feed_forward_calls = linear_calls[num_qkv_calls:]
        if not _can_be_feed_forward(feed_forward_calls, calls):
            return None

        inner_calls = calls[calls.index(qkv[0]) : calls.index(out)]
        norms = [self._norm_reader.read(call) for call in calls_of_type(NormCall, inner_calls)]
        attention = self._attention_reader.read(AttentionCalls(qkv, norms, out))
        return MixerReading(attention, qkv[0].input, out.output, feed_forward_calls)


def _first_with_another_input(calls: list[LinearCall]) -> int | None:
    """Return the index of the first call whose input differs from that of the first call."""
    for index, call in enumerate(calls):
        if not same_values(call.input, calls[0].input):
            return index
    return None


def _can_be_feed_forward(remaining_calls: list[LinearCall], layer_calls: list[Call]) -> bool:
    """Return True if the linear calls that a mixer leaves are enough for a feed-forward part."""
    if calls_of_type(SkippedMoECall, layer_calls):
        return not remaining_calls
    return len(remaining_calls) >= _MIN_FEED_FORWARD_CALLS
