"""This module computes a whole decoder, from the token ids to the logits."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, assert_never

import torch
from torch import Tensor
from torch.nn import functional

from worker.model.reference.attention import gate_values
from worker.model.reference.basics import ACTIVATIONS, project, scaled, soft_cap
from worker.model.reference.feed_forward import feed_forward
from worker.model.reference.operations import TORCH_OPERATIONS, Operations
from worker.model.reference.recurrent import apply_gate
from worker.model.spec import (
    Attention,
    Decoder,
    LatentAttention,
    Layer,
    LinearAttention,
    Mixer,
    Norm,
    PerLayerEmbedding,
    PerLayerInput,
    Projection,
    Recurrent,
    Residual,
    ShortConv,
)

# Given a layer's index, the input of its feed-forward sublayer and the residual stream, this
# returns the sublayer's output.
FeedForward = Callable[[int, Tensor, Tensor], Tensor]


class ImageTensors(NamedTuple):
    """This class holds a batch's `ImageRows` as tensors on the model's device."""

    rows: Tensor
    embeds: Tensor
    layer_addends: list[Tensor]


class CachedMixers(Protocol):
    """These are the steps of each mixer that use a cache. The caller owns it, and supplies them."""

    def attend(self, layer_index: int, attention: Attention, qkv_outputs: list[Tensor]) -> Tensor:
        """Return the outputs of all heads, before any output gate."""

    def attend_latent(
        self, layer_index: int, latent: LatentAttention, down_outputs: list[Tensor]
    ) -> Tensor:
        """Return the outputs of all heads."""

    def recur(self, layer_index: int, mixer: Recurrent, projected: Tensor) -> Tensor:
        """Return the result of `recurrent.recur` for the tokens of every sequence."""


def hidden_states(
    decoder: Decoder,
    token_ids: Tensor,
    positions: Tensor,
    mixers: CachedMixers,
    ops: Operations = TORCH_OPERATIONS,
    feed: FeedForward | None = None,
    input_embeds: Tensor | None = None,
    images: ImageTensors | None = None,
) -> Tensor:
    """Run the model up to the lm_head. If given, `feed` replaces the feed-forward sublayers."""
    if input_embeds is None:
        input_embeds = scaled(_look_up(decoder.embedding, token_ids), decoder.embedding_scale)
    if images is not None:
        input_embeds = input_embeds.index_copy(0, images.rows, images.embeds.to(input_embeds.dtype))
    if decoder.position_embedding:
        rows = positions + decoder.first_position
        input_embeds = input_embeds + functional.embedding(rows, decoder.position_embedding.weight)
    residual = ops.norm(decoder.embedding_norm, input_embeds)
    layer_inputs: tuple[Tensor, ...] = ()
    if decoder.per_layer_embedding is not None:
        layer_inputs = _per_layer_inputs(decoder.per_layer_embedding, token_ids, residual, ops)

    stream = _ResidualStream(residual, ops)
    for index, layer in enumerate(decoder.layers):
        stream.move_to(layer_device(layer))
        layer_input = None
        if layer.mixer is not None:
            connection = layer.mixer_residual
            normed = stream.read(connection.pre_norm)
            layer_input = stream.values
            stream.add(connection, _mix(layer.mixer, index, normed, mixers, ops))

        if layer.has_feed_forward:
            connection = layer.feed_forward_residual
            if layer.parallel and layer_input is not None:
                normed = ops.norm(connection.pre_norm, layer_input)
                stream.read(None)
            else:
                normed = stream.read(connection.pre_norm)
            if feed:
                stream.add(connection, feed(index, normed, stream.values))
            else:
                stream.add(connection, feed_forward(layer, normed, stream.values, ops))

        if layer.per_layer_input is not None:
            [own_input] = ops.move([layer_inputs[index]], layer_device(layer))
            output = _use_layer_input(layer.per_layer_input, stream.read(None), own_input)
            stream.add(Residual(None, layer.per_layer_input.post_norm), output)
        if layer.output_scale is not None:
            stream.values = stream.read(None) * layer.output_scale.values.to(stream.values.dtype)
        if images is not None and index < len(images.layer_addends):
            rows, addend = ops.move([images.rows, images.layer_addends[index]], layer_device(layer))
            stream.values = stream.read(None).index_add(0, rows, addend.to(stream.values.dtype))

    stream.move_to(decoder.lm_head.weight.device)
    return scaled(stream.read(decoder.final_norm), decoder.final_scale)


class _ResidualStream:
    """The residual stream adds a sublayer's output together with the next norm, in one kernel."""

    def __init__(self, values: Tensor, ops: Operations) -> None:
        self.values = values  # This lacks the last sublayer's output until `read` is called.
        self._ops = ops
        self._update: Tensor | None = None
        self._update_scale = 1.0

    def add(self, connection: Residual, output: Tensor) -> None:
        self._update = self._ops.norm(connection.post_norm, output)
        self._update_scale = connection.scale

    def read(self, norm: Norm | None) -> Tensor:
        """Finish the pending addition, and return the norm of the sum."""
        self.values, normed = self._ops.add_norm(
            self.values, self._update, self._update_scale, norm
        )
        self._update = None
        return normed

    def move_to(self, device: torch.device) -> None:
        if self._update is None:
            [self.values] = self._ops.move([self.values], device)
        else:
            self.values, self._update = self._ops.move([self.values, self._update], device)


def logits(decoder: Decoder, hidden: Tensor) -> Tensor:
    raw = project(decoder.lm_head, hidden).float()
    return soft_cap(scaled(raw, decoder.logit_scale), decoder.logit_softcap)


def _per_layer_inputs(
    spec: PerLayerEmbedding, token_ids: Tensor, embeds: Tensor, ops: Operations = TORCH_OPERATIONS
) -> tuple[Tensor, ...]:
    """Return each layer's part of a per-layer embedding."""
    projected = ops.norm(spec.norm, project(spec.projection, embeds) * spec.projection_scale)
    looked_up = _look_up(spec.table, token_ids) * spec.table_scale
    return torch.split((projected + looked_up) * spec.scale, spec.norm.group_size, 1)


def mixer_device(mixer: Mixer) -> torch.device:
    """Return the device that holds a mixer's weights and its cache."""
    return mixer.out.weight.device


def layer_device(layer: Layer) -> torch.device:
    if layer.mixer is not None:
        return mixer_device(layer.mixer)
    mlp = layer.moe.experts[0] if layer.moe else layer.mlp
    assert mlp is not None
    return mlp.down.weight.device


def decoder_devices(decoder: Decoder) -> list[torch.device]:
    """Return the devices that hold a decoder. The first has the embedding and the lm_head."""
    devices = [decoder.embedding.weight.device, *map(layer_device, decoder.layers)]
    return list(dict.fromkeys(devices))


def _look_up(table: Projection, token_ids: Tensor) -> Tensor:
    if table.forward is not None:
        return table.forward(token_ids)
    return functional.embedding(token_ids, table.weight)


def _mix(mixer: Mixer, index: int, x: Tensor, mixers: CachedMixers, ops: Operations) -> Tensor:
    match mixer:
        case Attention():
            qkv_outputs = ops.project_all(mixer.qkv, x)
            mixed = mixers.attend(index, mixer, qkv_outputs)
            if mixer.gate is not None:
                mixed = mixed * gate_values(mixer, qkv_outputs)
        case LatentAttention():
            down_outputs = ops.project_all(mixer.down, x)
            mixed = mixers.attend_latent(index, mixer, down_outputs)
        case LinearAttention() | ShortConv():
            outputs = ops.project_all(mixer.inputs, x)
            projected = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
            mixed = apply_gate(mixer, projected, mixers.recur(index, mixer, projected), ops.norm)
        case _:
            assert_never(mixer)
    return project(mixer.out, mixed)


def _use_layer_input(spec: PerLayerInput, residual: Tensor, layer_input: Tensor) -> Tensor:
    gate = ACTIVATIONS[spec.activation](project(spec.gate, residual))
    return project(spec.out, gate * layer_input)
