"""This module translates a `Decoder` into the C kernels' structures, and runs them."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never, get_args

import numpy as np
import numpy.typing as npt
from torch import Tensor

from worker.kernels import structures
from worker.kernels.library import Bytes, Floats, Kernels
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.lora.layers import LoRALayer
from worker.lora.weights import LoRAWeights
from worker.model.spec import (
    MLP,
    Activation,
    Attention,
    Decoder,
    Layer,
    MoE,
    Norm,
    Projection,
    Residual,
    UnsupportedError,
)
from worker.quantization.linear.native import NativeFormat, NativeMatrix, low_rank_tiles
from worker.quantization.linear.tensor import PackedTensor

Int32s = npt.NDArray[np.int32]

_HEAD_DIM_ALIGNMENT = 16  # The KV cache pads each head to whole vectors.


@dataclass(frozen=True)
class LayerCache:
    """A layer cache is one layer's KV cache. Its memory is shaped [KV head, page, bytes]."""

    memory: Bytes
    num_pages: int
    group: int  # The layer uses this row of the page tables.


class NativeModel:
    """A native model runs all the layers of a decoder in one call into the C kernels.

    Building one raises `UnsupportedError` if the kernels cannot run the decoder.
    """

    def __init__(
        self, decoder: Decoder, kernels: Kernels, caches: Sequence[LayerCache], kv_cache_dtype: str
    ) -> None:
        self._decoder = decoder
        self._kernels = kernels
        # The KV cache and the LoRA weights are both stored in this format.
        self._float_format = NativeFormat.F32 if kv_cache_dtype == "float32" else NativeFormat.F16
        # The C structures hold raw addresses, so whatever they point into is kept alive here.
        self._keep_alive: list[object] = []

        layers = (structures.Layer * len(decoder.layers))()
        for index, (layer, cache) in enumerate(zip(decoder.layers, caches, strict=True)):
            layers[index] = self._build_layer(layer, cache)
        self._model = structures.Model(
            layers=layers,
            embedding_norm=self._build_norm(decoder.embedding_norm),
            final_norm=self._build_norm(decoder.final_norm),
            cache_format=self._float_format,
            num_layers=len(decoder.layers),
            hidden_size=decoder.hidden_size,
            angles_per_row=sum(rotary.dim for rotary in decoder.rotaries),
        )
        self._batch = structures.Batch()  # Refilling one is cheaper than building one each step.

    def forward(
        self, hidden: Floats, angles: Floats, chunk_table: Int32s, page_tables: Int32s
    ) -> None:
        """Turn the embeddings in `hidden` into final hidden states, in place, and fill the cache.

        The kernels trust the arrays to be C-contiguous and of these types and shapes:

            hidden       float32 [rows, hidden size]
            angles       float32 [rows, RoPE cosines and sines]
            chunk_table  int32   [chunks, 5]: first row, tokens, first position, table offset,
                                 adapter
            page_tables  int32   [KV cache groups, entries]: a chunk's page table starts at its
                                 table offset in each row
        """
        num_rows = len(hidden)
        batch = self._batch
        batch.hidden = hidden.ctypes.data
        batch.angles = angles.ctypes.data
        batch.chunks = chunk_table.ctypes.data
        batch.page_tables = page_tables.ctypes.data
        batch.page_table_stride = page_tables.shape[1]
        batch.num_rows = num_rows
        batch.num_chunks = len(chunk_table)
        kernels = self._kernels
        workspace = kernels.workspace(kernels.forward_workspace_bytes(self._model, num_rows))
        kernels.forward(kernels.context, self._model, batch, workspace)

    def packed(self, projection: Projection) -> NativeMatrix:
        """Return a projection's weight in the kernels' format.

        Most weights were packed as they were loaded. Small ones, such as routers and position
        embeddings, were not, and are packed here.
        """
        weight = projection.weight
        if isinstance(weight, PackedTensor) and isinstance(weight.matrix, NativeMatrix):
            matrix = weight.matrix
        else:
            matrix = NativeMatrix(self._kernels, weight.detach())
        # The kernels trust these sizes.
        if matrix.shape != (projection.out_features, projection.in_features):
            raise UnsupportedError(
                f"{projection.name} does not have the shape that the code gives it"
            )
        self._keep_alive.append(matrix)
        return matrix

    def _build_layer(self, layer: Layer, cache: LayerCache) -> structures.Layer:
        struct = structures.Layer(
            mixer_residual=self._build_residual(layer.mixer_residual),
            feed_forward_residual=self._build_residual(layer.feed_forward_residual),
            parallel=layer.parallel,
        )
        match layer.mixer:
            case Attention():
                struct.mixer = self._build_attention(layer.mixer, cache)
            case _:
                assert_never(layer.mixer)
        if layer.mlp is not None:
            struct.mlp = self._build_mlp(layer.mlp)
        if layer.moe is not None:
            struct.moe = self._build_moe(layer.moe)
        return struct

    def _build_attention(self, attention: Attention, cache: LayerCache) -> structures.Attention:
        heads = attention.heads
        if heads.head_dim > structures.MAX_HEAD_DIM:
            raise UnsupportedError(
                f"the C kernels need a head_dim of at most {structures.MAX_HEAD_DIM}"
            )
        page_bytes = PAGE_SIZE * self._cache_bytes_per_token(attention)
        if cache.memory.nbytes < cache.num_pages * page_bytes:
            raise ValueError(f"{cache.memory.nbytes} bytes cannot hold {cache.num_pages} pages")
        self._keep_alive.append(cache.memory)
        struct = structures.Attention(
            qkv=self._build_side_by_side(attention.qkv),
            out=self._build_matrix(attention.out),
            q_norm=self._build_norm(attention.q_norm),
            k_norm=self._build_norm(attention.k_norm),
            alibi_slopes=self._float32_address(attention.alibi_slopes),
            cache=cache.memory.ctypes.data,
            num_pages=cache.num_pages,
            cache_group=cache.group,
            num_heads=heads.num_heads,
            num_kv_heads=heads.num_kv_heads,
            head_dim=heads.head_dim,
            q_stride=heads.q_stride,
            k_offset=heads.k_offset,
            v_offset=heads.v_offset,
            kv_stride=heads.kv_stride,
            sliding_window=attention.sliding_window,
            scale=attention.scale,
            softcap=attention.softcap,
            clip_qkv=attention.clip_qkv,
        )
        if attention.rotary is not None:
            struct.rotary_dim = attention.rotary.dim
            struct.rotary_interleaved = attention.rotary.interleaved
            struct.angles_offset = self._decoder.rotaries[attention.rotary]
        return struct

    def _cache_bytes_per_token(self, attention: Attention) -> int:
        """Return the bytes that the kernels write for one token's keys and values in one layer."""
        heads = attention.heads
        padded_head_dim = heads.head_dim + -heads.head_dim % _HEAD_DIM_ALIGNMENT
        element_bytes = 4 if self._float_format == NativeFormat.F32 else 2
        return 2 * heads.num_kv_heads * padded_head_dim * element_bytes

    def _build_mlp(self, mlp: MLP) -> structures.MLP:
        return structures.MLP(
            up=self._build_side_by_side(mlp.up),
            down=self._build_matrix(mlp.down),
            activation=get_args(Activation).index(mlp.activation),
            gate_half=structures.NO_GATE if mlp.gate_half is None else mlp.gate_half,
        )

    def _build_moe(self, moe: MoE) -> structures.MoE:
        experts = (structures.MLP * len(moe.experts))()
        for index, expert in enumerate(moe.experts):
            experts[index] = self._build_mlp(expert)
        self._keep_alive.append(experts)
        struct = structures.MoE(
            router=self._build_matrix(moe.router),
            experts=ctypes.addressof(experts),
            top_k=moe.top_k,
            sigmoid=moe.sigmoid,
            renormalize=moe.renormalize,
            scale=moe.scale,
        )
        if moe.shared_gate is not None:
            struct.shared_gate = self._build_matrix(moe.shared_gate)
        if moe.bias is not None:
            struct.bias = self._float32_address(moe.bias.values)
        return struct

    def _build_residual(self, residual: Residual) -> structures.Residual:
        return structures.Residual(
            pre_norm=self._build_norm(residual.pre_norm),
            post_norm=self._build_norm(residual.post_norm),
            scale=residual.scale,
        )

    def _build_norm(self, norm: Norm | None) -> structures.Norm:
        if norm is None:
            return structures.Norm()
        return structures.Norm(
            weight=self._float32_address(norm.weight),
            bias=self._float32_address(norm.bias),
            size=len(norm.weight),
            group_size=norm.group_size,
            subtract_mean=norm.subtract_mean,
            epsilon=norm.epsilon,
        )

    def _build_side_by_side(
        self, projections: tuple[Projection, ...]
    ) -> tuple[structures.Matrix, ...]:
        """Return the matrices of projections that read the same input, such as q, k and v.

        They may differ in format. Neighbors that agree share one prepared input, but the kernels
        compare column orders (GPTQ's act-order) only by address, so equal orders get the same one.
        """
        matrices = tuple(map(self._build_matrix, projections))
        order_addresses: dict[bytes, int] = {}
        for matrix in matrices:
            if matrix.order is not None:
                order = ctypes.string_at(matrix.order, matrix.cols * ctypes.sizeof(ctypes.c_int32))
                matrix.order = order_addresses.setdefault(order, matrix.order)
        return matrices

    def _build_matrix(self, projection: Projection) -> structures.Matrix:
        """Return a projection's matrix, with its bias and the LoRA weights of every adapter."""
        struct = structures.Matrix.from_buffer_copy(self.packed(projection).struct)
        struct.bias = self._float32_address(projection.bias)
        adapters = self._decoder.adapters
        if adapters and isinstance(projection.forward, LoRALayer):
            loras = (structures.LoRA * (len(adapters.names) + 1))()  # Index 0 means no adapter.
            for index, weights in projection.forward.weights_by_adapter.items():
                loras[index] = self._build_lora(weights, adapters.names[index], projection.name)
            self._keep_alive.append(loras)
            struct.loras = ctypes.addressof(loras)
        return struct

    def _build_lora(
        self, weights: LoRAWeights, adapter_name: str, projection_name: str
    ) -> structures.LoRA:
        """Pack one adapter's weights for one projection. The kernels run only plain LoRA."""
        lora_a = weights.lora_a
        lora_b = weights.lora_b
        extras = (weights.output_scale, weights.output_bias, *weights.saved_tensors.values())
        has_extras = any(extra is not None for extra in extras)
        if lora_a is None or lora_b is None or len(lora_a) > structures.MAX_LORA_RANK or has_extras:
            raise UnsupportedError(
                f"the adapter {adapter_name} is not plain LoRA of a rank up to "
                f"{structures.MAX_LORA_RANK} in {projection_name}"
            )
        # A and B are scaled to the same magnitude, so that neither comes near float16's limits.
        magnitude_ratio = lora_b.abs().max() / lora_a.abs().max()
        balance = float(magnitude_ratio.sqrt().nan_to_num(nan=1, posinf=1)) or 1
        return structures.LoRA(
            a=self._pack_lora_matrix(lora_a * balance),
            b=self._pack_lora_matrix(lora_b / balance),
            format=self._float_format,
            rank=len(lora_a),
        )

    def _pack_lora_matrix(self, weight: Tensor) -> int:
        """Pack a LoRA matrix into tiles, and return their address."""
        if self._float_format == NativeFormat.F16:
            weight = weight.half()
        tiles = low_rank_tiles(self._kernels, weight)
        self._keep_alive.append(tiles)
        return tiles.data_ptr()

    def _float32_address(self, tensor: Tensor | None) -> int | None:
        """Return the address of a tensor's values in float32, or None (NULL) for no tensor."""
        if tensor is None:
            return None
        values = tensor.detach().float().contiguous()
        self._keep_alive.append(values)
        return values.data_ptr()
