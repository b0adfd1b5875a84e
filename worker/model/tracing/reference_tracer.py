"""The reference tracer runs a decoder spec on a tracing model's fake weights.

It uses the reference implementation in `worker.model.reference`. If the spec is right, its trace
has the same inputs at every matrix as a trace of the model's own code.
"""

from dataclasses import replace

import torch
from torch import Tensor

from worker.model import reference
from worker.model.spec import Decoder, Norm, map_parts
from worker.model.tracing.driver import ForwardDriver
from worker.model.tracing.synthetic_cache import SyntheticKVCache
from worker.model.tracing.trace import Routing, SkippedMoECall, Trace
from worker.model.tracing.tracing_model import TracingModel

# This maps a layer's index to its keys and its values, each as [tokens, KV heads, head_dim].
_KVStates = dict[int, tuple[Tensor, Tensor]]


class ReferenceTracer:
    """This class mirrors `ForwardDriver`, with a decoder spec in place of the model's own code."""

    def __init__(self, driver: ForwardDriver) -> None:
        self._driver = driver
        self._tracing_model = driver.tracing_model
        self._prompt_states: _KVStates = {}

    def run_prompt(self, decoder: Decoder, length: int, gain: float, routing: Routing) -> Trace:
        """Trace a short prompt. At a gain of 1, its keys and values are kept for `run_step`."""
        if gain > 1:
            decoder = _with_norm_gain(decoder, gain)
        token_ids = self._driver.token_ids(0, length)
        forward = _Forward(self._tracing_model, decoder, token_ids)
        trace = self._tracing_model.recorder.record(forward.logits, gain, routing)
        if gain == 1:
            self._prompt_states.update(forward.new_states)
        return trace

    def run_step(self, decoder: Decoder, cache: SyntheticKVCache) -> Trace:
        """Trace the new tokens after a synthetic KV cache, which repeats the last kept prompt."""
        start = cache.length - cache.num_new
        token_ids = self._driver.token_ids(start, cache.length)
        forward = _Forward(self._tracing_model, decoder, token_ids, cache, self._prompt_states)
        return self._tracing_model.recorder.record(forward.logits, gain=1.0, routing="fixed")


class _Forward:
    """This is one forward pass of the reference implementation, with or without a cache."""

    def __init__(
        self,
        tracing_model: TracingModel,
        decoder: Decoder,
        token_ids: list[int],
        cache: SyntheticKVCache | None = None,
        prompt_states: _KVStates | None = None,
    ) -> None:
        self.new_states: _KVStates = {}
        self._recorder = tracing_model.recorder
        self._decoder = decoder
        self._token_ids = torch.tensor(token_ids)
        self._cache = cache
        self._prompt_states = prompt_states or {}

        end = cache.length if cache else len(token_ids)
        start = end - len(token_ids)
        self._positions = torch.arange(start, end)
        self._angles = torch.from_numpy(decoder.prompt_angles(start, end))

        # This maps each skipped MoE block to the block that runs in its place.
        self._representative_of = tracing_model.moe_skipper.skipped
        self._skipped_by_layer = {block.layer_index: block for block in self._representative_of}
        self._feed_forward_outputs: dict[int, Tensor] = {}

    def logits(self) -> Tensor:
        """Return the logits of every position of a prompt, or of the last one after a cache."""
        hidden_states = reference.hidden_states(
            self._decoder, self._token_ids, self._positions, self._attend, feed=self._feed_forward
        )
        if self._cache is not None:
            hidden_states = hidden_states[-1:]
        return reference.logits(self._decoder, hidden_states)

    def _attend(self, layer_index: int, projected: list[Tensor]) -> Tensor:
        attention = self._decoder.layers[layer_index].mixer
        angles = reference.layer_angles(self._decoder, attention, self._angles)
        queries, keys, values = reference.rotated_heads(attention, projected, angles)
        self.new_states[layer_index] = (keys, values)
        key_positions = self._positions
        if self._cache is not None:
            prompt_keys, prompt_values = self._prompt_states[layer_index]
            keys = torch.cat([self._cache.sampled_states(prompt_keys, axis=0), keys])
            values = torch.cat([self._cache.sampled_states(prompt_values, axis=0), values])
            key_positions = self._cache.positions
        mask = reference.mask_of_keys(
            attention, self._positions[None], key_positions, queries.dtype
        )
        return reference.scaled_dot_product(attention, queries, keys[None], values[None], mask)

    def _feed_forward(self, layer_index: int, hidden_states: Tensor) -> Tensor:
        """Run a layer's feed-forward part, or skip it if the tracing model skips it."""
        skipped_block = self._skipped_by_layer.get(layer_index)
        if skipped_block is not None:
            representative = self._representative_of[skipped_block]
            self._recorder.trace.add(SkippedMoECall(skipped_block, representative, hidden_states))
            return self._feed_forward_outputs[representative.layer_index]
        layer = self._decoder.layers[layer_index]
        output = reference.feed_forward(layer, hidden_states, reference.TORCH_OPERATIONS)
        self._feed_forward_outputs[layer_index] = output
        return output


def _with_norm_gain(decoder: Decoder, gain: float) -> Decoder:
    """Return the decoder with each norm's output multiplied, as the tracing model's hooks do it."""

    def amplified(norm: Norm) -> Norm:
        bias = None if norm.bias is None else norm.bias * gain
        return replace(norm, weight=norm.weight * gain, bias=bias)

    return map_parts(decoder, Norm, amplified)
