"""This module translates a `Decoder` into the C kernels' structures, and runs them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import numpy.typing as npt
import torch

from worker.kernels import structures
from worker.kernels.library import Floats, Kernels
from worker.model.spec import (
    MLP,
    Activation,
    Attention,
    Decoder,
    LatentAttention,
    Layer,
    LinearAttention,
    MoE,
    MoEBranches,
    Norm,
    Residual,
    ShortConv,
    UnsupportedError,
)
from worker.quantization.linear.formats import NativeFormat
from worker.runners.backends.native.caches import LayerCache, LayerPages, LayerStates
from worker.runners.backends.native.mixers import MixerBuilder
from worker.runners.backends.native.weights import NativeWeights

Int32s = npt.NDArray[np.int32]

_ACTIVATIONS = get_args(Activation)


@dataclass(frozen=True)
class NativeBatch:
    """These are the arrays of `tw_batch`. The kernels trust them to be C-contiguous."""

    hidden: Floats  # This is [rows, hidden size], and is changed in place.
    angles: Floats  # This is [rows, the columns of `Decoder.angles`].
    chunks: Int32s  # Each row has the fields of a `tw_chunk`.
    page_tables: Int32s  # This is [KV cache groups, entries].
    per_layer_inputs: Floats | None = None
    draft_log: Floats | None = None
    last_visible_keys: Int32s | None = None


class NativeModel:
    """A native model runs the layers of a decoder in one call into the C kernels.

    Building one raises `UnsupportedError` if the kernels cannot run the decoder.
    """

    def __init__(
        self, decoder: Decoder, kernels: Kernels, caches: Sequence[LayerCache], kv_cache_dtype: str
    ) -> None:
        is_float32 = kv_cache_dtype == "float32"
        float_format = NativeFormat.F32 if is_float32 else NativeFormat.F16
        self.weights = NativeWeights(kernels, decoder.adapters, float_format)
        self._kernels = kernels
        self._caches = caches  # The structures point into these.
        self._mixers = MixerBuilder(decoder, self.weights, getattr(torch, kv_cache_dtype))

        layers = (structures.Layer * len(decoder.layers))()
        for index, (layer, cache) in enumerate(zip(decoder.layers, caches, strict=True)):
            layers[index] = self._build_layer(layer, cache)
        self.draft_log_width = self._mixers.draft_log_width
        self._model = structures.Model(
            layers=layers,
            embedding_norm=self.weights.norm(decoder.embedding_norm),
            final_norm=self.weights.norm(decoder.final_norm),
            draft_log_width=self.draft_log_width,
            cache_format=NativeFormat.INT8 if kv_cache_dtype == "int8" else float_format,
            num_layers=len(decoder.layers),
            hidden_size=decoder.hidden_size,
            angles_per_row=sum(encoding.dim for encoding in decoder.angle_columns),
        )
        if embedding := decoder.per_layer_embedding:
            self._model.per_layer_projection = self.weights.matrix(embedding.projection)
            self._model.per_layer_norm = self.weights.norm(embedding.norm)
            self._model.per_layer_projection_scale = embedding.projection_scale
            self._model.per_layer_scale = embedding.scale
        self._batch = structures.Batch()  # Refilling one is cheaper than building one each step.

    def forward(
        self, inputs: NativeBatch, layers: range | None = None, caches_next_layer: bool = False
    ) -> None:
        """Run some layers, or all of them, over `inputs.hidden`, and update their caches.

        With `caches_next_layer`, the keys and values of the layer after those are cached too.
        """
        if layers is None:
            layers = range(self._model.num_layers)
        batch = self._batch
        batch.hidden = inputs.hidden.ctypes.data
        batch.angles = inputs.angles.ctypes.data
        batch.per_layer_inputs = _address(inputs.per_layer_inputs)
        batch.draft_log = _address(inputs.draft_log)
        batch.last_visible_keys = _address(inputs.last_visible_keys)
        batch.chunks = inputs.chunks.ctypes.data
        batch.page_tables = inputs.page_tables.ctypes.data
        batch.page_table_stride = inputs.page_tables.shape[1]
        batch.num_rows = len(inputs.hidden)
        batch.num_chunks = len(inputs.chunks)
        batch.first_layer = layers.start
        batch.end_layer = layers.stop
        batch.caches_end_layer = caches_next_layer
        self._kernels.forward(self._kernels.context, self._model, batch, self._workspace(batch))

    def commit_drafts(self, draft_log: Floats, chunks: Int32s) -> None:
        """Advance the recurrent states over chunks whose rows are those of the draft log."""
        batch = structures.Batch(
            draft_log=draft_log.ctypes.data,
            chunks=chunks.ctypes.data,
            num_rows=len(draft_log),
            num_chunks=len(chunks),
        )
        kernels = self._kernels
        kernels.commit_drafts(kernels.context, self._model, batch, self._workspace(batch))

    def _workspace(self, batch: structures.Batch) -> int:
        size = self._kernels.forward_workspace_bytes(self._model, batch.num_rows)
        return self._kernels.workspace(size)

    def _build_layer(self, layer: Layer, cache: LayerCache) -> structures.Layer:
        weights = self.weights
        struct = structures.Layer(
            mixer_residual=self._build_residual(layer.mixer_residual),
            feed_forward_residual=self._build_residual(layer.feed_forward_residual),
            output_scale=weights.floats(layer.output_scale),
            parallel=layer.parallel,
        )
        match layer.mixer, cache:
            case None, _:
                pass
            case Attention() as attention, LayerPages() as pages:
                struct.attention = self._mixers.attention(attention, pages)
            case LatentAttention() as latent, LayerPages() as pages:
                struct.attention, struct.latent = self._mixers.latent_attention(latent, pages)
            case LinearAttention() | ShortConv() as recurrent, LayerStates() as states:
                struct.recurrent = self._mixers.recurrent(recurrent, states)
            case _:
                raise TypeError(f"{type(layer.mixer).__name__} cannot use {type(cache).__name__}")
        if layer.mlp is not None:
            struct.mlp = self._build_mlp(layer.mlp)
        if layer.moe is not None:
            struct.moe = self._build_moe(layer.moe)
        if sublayer := layer.per_layer_input:
            struct.per_layer_input = structures.PerLayerInput(
                gate=weights.matrix(sublayer.gate),
                out=weights.matrix(sublayer.out),
                post_norm=weights.norm(sublayer.post_norm),
                activation=_ACTIVATIONS.index(sublayer.activation),
            )
        return struct

    def _build_mlp(self, mlp: MLP) -> structures.MLP:
        struct = structures.MLP(
            up=self.weights.side_by_side(mlp.up),
            down=self.weights.matrix(mlp.down),
            activation=_ACTIVATIONS.index(mlp.activation),
            gate_half=structures.NO_GATE if mlp.gate_half is None else mlp.gate_half,
            interleaved=mlp.interleaved,
        )
        if mlp.clamped is not None:
            struct.swiglu_alpha = mlp.clamped.alpha
            struct.swiglu_limit = mlp.clamped.limit
        return struct

    def _build_moe(self, moe: MoE) -> structures.MoE:
        weights = self.weights
        struct = structures.MoE(
            router=weights.matrix(moe.router),
            experts=weights.array([self._build_mlp(expert) for expert in moe.experts]),
            bias=weights.floats(moe.bias),
            expert_scales=weights.floats(moe.expert_scales),
            top_k=moe.top_k,
            sigmoid=moe.sigmoid,
            renormalize=moe.renormalize,
            scale=moe.scale,
        )
        if moe.shared_gate is not None:
            struct.shared_gate = weights.matrix(moe.shared_gate)
        if moe.groups is not None:
            if moe.groups.num_groups > structures.MAX_EXPERT_GROUPS:
                raise UnsupportedError(f"it has over {structures.MAX_EXPERT_GROUPS} expert groups")
            struct.num_groups = moe.groups.num_groups
            struct.top_groups = moe.groups.top_groups
            struct.scored_experts = moe.groups.scored_experts
        if moe.branches is not None:
            struct.shared_post_norm = weights.norm(moe.branches.shared_post_norm)
            struct.router_norm = weights.norm(_scaled_router_norm(moe.branches))
            struct.experts_pre_norm = weights.norm(moe.branches.experts_pre_norm)
            struct.experts_post_norm = weights.norm(moe.branches.experts_post_norm)
        return struct

    def _build_residual(self, residual: Residual) -> structures.Residual:
        return structures.Residual(
            pre_norm=self.weights.norm(residual.pre_norm),
            post_norm=self.weights.norm(residual.post_norm),
            scale=residual.scale,
        )


def _scaled_router_norm(branches: MoEBranches) -> Norm:
    """Return the router's norm, with the scales that follow it folded into its weight and bias."""
    norm = branches.router_norm
    scales = branches.router_scales.values.float() * branches.router_scale
    bias = None if norm.bias is None else norm.bias * scales
    return replace(norm, weight=norm.weight * scales, bias=bias)


def _address(array: Floats | Int32s | None) -> int | None:
    return None if array is None else array.ctypes.data
