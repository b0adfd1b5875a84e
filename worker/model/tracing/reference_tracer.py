"""The reference tracer runs a decoder spec on a tracing model's fake weights.

It uses the reference implementation in `worker.model.reference`. If the spec is right, its trace
has the same inputs at every matrix as a trace of the model's own code.
"""

from dataclasses import replace

import torch
from torch import Tensor

from worker.model import reference
from worker.model.spec import Attention, Decoder, LatentAttention, Norm, Recurrent, map_parts
from worker.model.tracing.driver import PROMPT_LENGTH, ForwardDriver, Step
from worker.model.tracing.trace import Routing, SkippedMoECall, Trace
from worker.model.tracing.tracing_model import TracingModel

# This maps a layer's index to what the layer caches. Attention has its keys and values, each as
# [tokens, KV heads, head_dim]. Latent attention has its cached vectors before those two. A
# recurrent layer has its state.
_LayerStates = dict[int, tuple[Tensor, ...]]


class ReferenceTracer:
    """This class mirrors `ForwardDriver`, with a decoder spec in place of the model's own code."""

    def __init__(self, driver: ForwardDriver) -> None:
        self._driver = driver
        self._tracing_model = driver.tracing_model
        self._prompt_states: _LayerStates = {}

    def run_prompt(self, decoder: Decoder, length: int, gain: float, routing: Routing) -> Trace:
        """Trace a short prompt. At a gain of 1, its layers' caches are kept for `run_step`."""
        if gain > 1:
            decoder = _with_norm_gain(decoder, gain)
        token_ids = self._driver.token_ids(0, length)
        forward = _Forward(self._tracing_model, decoder, token_ids)
        trace = self._tracing_model.recorder.record(forward.logits, gain, routing)
        if gain == 1 and length == PROMPT_LENGTH:
            self._prompt_states.update(forward.new_states)
        return trace

    def run_step(self, decoder: Decoder, step: Step) -> Trace:
        """Repeat a step of the model's own code, after a synthetic cache of the kept prompt."""
        cache = step.cache
        token_ids = self._driver.token_ids(cache.length - cache.num_new, cache.length)
        forward = _Forward(self._tracing_model, decoder, token_ids, step, self._prompt_states)
        return self._tracing_model.recorder.record(forward.logits, gain=1.0, routing="fixed")


class _Forward:
    """This is one forward pass of the reference implementation, with or without a cache."""

    def __init__(
        self,
        tracing_model: TracingModel,
        decoder: Decoder,
        token_ids: list[int],
        step: Step | None = None,
        prompt_states: _LayerStates | None = None,
    ) -> None:
        self.new_states: _LayerStates = {}
        self._recorder = tracing_model.recorder
        self._decoder = decoder
        self._token_ids = torch.tensor(token_ids)
        self._step = step
        self._prompt_states = prompt_states or {}

        end = step.cache.length if step else len(token_ids)
        start = end - len(token_ids)
        self._positions = torch.arange(start, end)
        self._key_positions = step.cache.positions if step else self._positions
        self._angles = torch.from_numpy(decoder.prompt_angles(start, end))

        # This maps each skipped MoE block to the block that runs in its place.
        self._representative_of = tracing_model.moe_skipper.skipped
        self._skipped_by_layer = {block.layer_index: block for block in self._representative_of}
        self._feed_forward_outputs: dict[int, Tensor] = {}

    def logits(self) -> Tensor:
        """Return the logits of every position of a prompt, or of the last one after a cache."""
        hidden_states = reference.hidden_states(
            self._decoder, self._token_ids, self._positions, self, feed=self._feed_forward
        )
        if self._step is not None:
            hidden_states = hidden_states[-1:]
        return reference.logits(self._decoder, hidden_states)

    def attend(self, layer_index: int, attention: Attention, qkv_outputs: list[Tensor]) -> Tensor:
        angles = reference.layer_angles(self._decoder, attention, self._angles)
        if attention.kv_source is None:
            queries, keys, values = reference.rotated_heads(attention, qkv_outputs, angles)
            self.new_states[layer_index] = (keys, values)
            keys, values = self._with_cached(layer_index)
        else:
            queries = reference.split_queries(attention, qkv_outputs)
            queries = reference.rotate(attention, queries, angles)
            keys, values = self._with_cached(attention.kv_source)
        queries = reference.scale_queries(self._decoder, attention, queries, self._angles)
        return self._attend_to(attention, queries, keys, values)

    def attend_latent(
        self, layer_index: int, latent: LatentAttention, down_outputs: list[Tensor]
    ) -> Tensor:
        """Compute the expanded form, since only that multiplies by `kv_up` as the model does."""
        angles = reference.layer_angles(self._decoder, latent.absorbed, self._angles)
        queries, vectors = reference.latent_inputs(latent, down_outputs, angles)
        # Some code caches the latents and expands them all at each step, and some caches the keys.
        expands_whole_cache = False
        if self._step is not None:
            expanded_rows = self._step.trace.inputs_by_name()[latent.kv_up.name]
            expands_whole_cache = len(expanded_rows) > len(vectors)
        if expands_whole_cache:
            self.new_states[layer_index] = (vectors,)
            [all_vectors] = self._with_cached(layer_index)
            keys, values = reference.expand_latents(latent, all_vectors)
        else:
            self.new_states[layer_index] = (vectors, *reference.expand_latents(latent, vectors))
            _, keys, values = self._with_cached(layer_index)
        return self._attend_to(latent.expanded, queries, keys, values)

    def recur(self, layer_index: int, mixer: Recurrent, projected: Tensor) -> Tensor:
        """Continue from the prompt's state. A synthetic cache leaves that as it is."""
        state = torch.zeros(mixer.state_size)
        if self._step is not None:
            state.copy_(self._prompt_states[layer_index][0])
        self.new_states[layer_index] = (state,)
        return reference.recur(mixer, projected, state)

    def _with_cached(self, layer_index: int) -> list[Tensor]:
        """Return each of a layer's new tensors, with the synthetic cache's sample before it."""
        new_states = self.new_states[layer_index]
        if self._step is None:
            return list(new_states)
        joined = []
        for new, of_prompt in zip(new_states, self._prompt_states[layer_index], strict=False):
            joined.append(torch.cat([self._step.cache.sampled_states(of_prompt, axis=0), new]))
        return joined

    def _attend_to(
        self, attention: Attention, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        mask = reference.mask_of_keys(
            attention, self._positions[None], self._key_positions, queries.dtype
        )
        return reference.scaled_dot_product(attention, queries, keys[None], values[None], mask)

    def _feed_forward(self, layer_index: int, hidden_states: Tensor, residual: Tensor) -> Tensor:
        """Run a layer's feed-forward part, or skip it if the tracing model skips it."""
        skipped_block = self._skipped_by_layer.get(layer_index)
        if skipped_block is not None:
            representative = self._representative_of[skipped_block]
            self._recorder.trace.add(SkippedMoECall(skipped_block, representative, hidden_states))
            return self._feed_forward_outputs[representative.layer_index]
        layer = self._decoder.layers[layer_index]
        output = reference.feed_forward(layer, hidden_states, residual, reference.TORCH_OPERATIONS)
        self._feed_forward_outputs[layer_index] = output
        return output


def _with_norm_gain(decoder: Decoder, gain: float) -> Decoder:
    """Return the decoder with each norm's output multiplied, as the tracing model's hooks do it."""

    def amplified(norm: Norm) -> Norm:
        bias = None if norm.bias is None else norm.bias * gain
        return replace(norm, weight=norm.weight * gain, bias=bias)

    return map_parts(decoder, Norm, amplified)
