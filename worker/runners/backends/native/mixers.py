"""This module translates a layer's mixer into the C kernels' structures.

The kernels trust what they are given, so their limits and the caches' sizes are checked here.
"""

from dataclasses import asdict

import torch
from torch import Tensor

from worker.kernels import structures
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.model import reference
from worker.model.spec import (
    Attention,
    CausalConv,
    Decoder,
    LatentAttention,
    LinearAttention,
    Recurrent,
    UnsupportedError,
)
from worker.runners.backends.native.caches import (
    LayerPages,
    LayerStates,
    native_row_size,
    native_state_size,
)
from worker.runners.backends.native.weights import NativeWeights


class MixerBuilder:
    """One builder builds the mixers of all of a decoder's layers, in their order."""

    def __init__(self, decoder: Decoder, weights: NativeWeights, cache_dtype: torch.dtype) -> None:
        self.draft_log_width = 0  # This grows by the projections of each recurrent layer.
        self._decoder = decoder
        self._weights = weights
        self._cache_dtype = cache_dtype

    def attention(
        self, attention: Attention, pages: LayerPages, vectors_per_token: int = 2
    ) -> structures.Attention:
        weights = self._weights
        heads = attention.heads
        _require_at_most(heads.head_dim, structures.MAX_HEAD_DIM, "a head_dim")
        has_wide_k_norm = attention.k_norm and attention.k_norm.group_size > heads.head_dim
        if has_wide_k_norm and heads.k_offset == heads.v_offset:
            raise UnsupportedError("its values are its keys before a norm over all the heads")
        row_bytes = native_row_size(heads.head_dim, self._cache_dtype) * self._cache_dtype.itemsize
        page_bytes = vectors_per_token * PAGE_SIZE * row_bytes
        num_heads, _, given_page_bytes = pages.memory.shape
        if num_heads < heads.num_kv_heads or given_page_bytes < page_bytes:
            raise ValueError(f"a cache of the shape {pages.memory.shape} is too small")
        head_stride, page_stride, _ = pages.memory.strides
        cache = structures.KVCache(
            data=pages.memory.ctypes.data,
            head_stride=head_stride,
            page_stride=page_stride,
            group=pages.group,
        )
        struct = structures.Attention(
            qkv=weights.side_by_side(attention.qkv),
            out=weights.matrix(attention.out),
            q_norm=weights.norm(attention.q_norm),
            k_norm=weights.norm(attention.k_norm),
            v_norm=weights.norm(attention.v_norm),
            alibi_slopes=weights.floats(attention.alibi_slopes),
            sinks=weights.floats(attention.sinks),
            cache=cache,
            shares_kv=attention.kv_source is not None,
            **asdict(heads),
            sliding_window=attention.sliding_window,
            scale=attention.scale,
            softcap=attention.softcap,
            clip_qkv=attention.clip_qkv,
        )
        if attention.gate is not None:
            struct.gate = structures.OutputGate(**asdict(attention.gate))
        if attention.rotary is not None:
            struct.rotary_dim = attention.rotary.dim
            struct.rotary_interleaved = attention.rotary.interleaved
            struct.angles_offset = self._decoder.angle_columns[attention.rotary]
        if attention.query_scale is not None:
            struct.has_query_scale = True
            struct.query_scale_offset = self._decoder.angle_columns[attention.query_scale]
        return struct

    def latent_attention(
        self, latent: LatentAttention, pages: LayerPages
    ) -> tuple[structures.Attention, structures.Latent]:
        weights = self._weights
        _require_at_most(latent.nope_dim, structures.MAX_HEAD_DIM, "a head_dim")
        attention = self.attention(latent.absorbed, pages, vectors_per_token=1)
        attention.q_norm = weights.norm(latent.q_norm)
        attention.k_norm = weights.norm(latent.kv_norm)
        key_up, value_up = reference.kv_up_by_head(latent)
        struct = structures.Latent(
            key_up=weights.repacked(key_up.mT, like=latent.kv_up),
            value_up=weights.repacked(value_up, like=latent.kv_up),
            rank=latent.rank,
        )
        if latent.q_up is not None:
            struct.q_up = weights.matrix(latent.q_up)
        return attention, struct

    def recurrent(self, mixer: Recurrent, states: LayerStates) -> structures.Recurrent:
        weights = self._weights
        if states.memory.shape[1] < native_state_size(mixer):
            raise ValueError(f"states of the shape {states.memory.shape} are too small")
        struct = structures.Recurrent(
            inputs=weights.side_by_side(mixer.inputs),
            out=weights.matrix(mixer.out),
            states=states.memory.ctypes.data,
            slot_stride=states.memory.strides[0] // states.memory.itemsize,
            draft_log_offset=self.draft_log_width,
        )
        self.draft_log_width += sum(projection.out_features for projection in mixer.inputs)
        if not isinstance(mixer, LinearAttention):
            struct.conv = self._conv(mixer.conv, torch.arange(mixer.conv.num_channels))
            return struct

        _require_at_most(mixer.key_dim, structures.MAX_HEAD_DIM, "a state size")
        struct.conv = self._conv(mixer.conv, mixer.conv_columns)
        struct.norm = weights.norm(mixer.norm)
        struct.gate_columns = weights.ints(mixer.gate_columns[:: mixer.value_dim])
        struct.a_columns = weights.ints(mixer.a_columns)
        struct.b_columns = weights.ints(mixer.b_columns)
        struct.a = weights.floats(-mixer.a_log.values.float().exp())
        struct.dt_bias = weights.floats(mixer.dt_bias)
        struct.skip = weights.floats(mixer.skip)
        struct.num_heads = mixer.num_heads
        struct.num_key_heads = mixer.num_key_heads
        struct.key_dim = mixer.key_dim
        struct.q_offset = mixer.q_offset
        struct.k_offset = mixer.k_offset
        struct.v_offset = mixer.v_offset
        struct.gate_before_norm = mixer.gate_before_norm
        return struct

    def _conv(self, conv: CausalConv, columns: Tensor) -> structures.Conv:
        _require_at_most(conv.kernel_size, structures.MAX_CONV_TAPS, "a convolution")
        runs = _conv_runs(columns.tolist())
        return structures.Conv(
            weight=self._weights.floats(conv.weight.values[:, 0].T),
            bias=self._weights.floats(conv.bias),
            runs=self._weights.array(runs),
            num_runs=len(runs),
            num_channels=conv.num_channels,
            kernel_size=conv.kernel_size,
            silu=conv.silu,
        )


def _conv_runs(columns: list[int]) -> list[structures.ConvRun]:
    """Cut a convolution's channels wherever their input columns jump, or a run is full."""
    runs = []
    first = 0
    for end in range(1, len(columns) + 1):
        is_continued = end < len(columns) and columns[end] == columns[end - 1] + 1
        if not is_continued or end - first == structures.MAX_CONV_RUN:
            run = structures.ConvRun(
                first_column=columns[first], first_channel=first, num_channels=end - first
            )
            runs.append(run)
            first = end
    return runs


def _require_at_most(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise UnsupportedError(f"the C kernels need {what} of at most {limit}, and not {size}")
