"""The CPU back end: one call into the C kernels for all the layers of a step."""

from array import array
from typing import Any

import torch
from torch import Tensor

from worker.engine.pages import PAGE_TOKENS, pages_for
from worker.engine.step import Chunk
from worker.kernels.library import (
    MAX_HEAD_DIM,
    CBatch,
    CLayer,
    CMatrix,
    CModel,
    Floats,
    Kernels,
    anonymous_memory,
)
from worker.kernels.matrix import Format, NativeMatrix
from worker.kernels.tensor import PackedTensor
from worker.runners.fused.decoder import Decoder, Layer, UnsupportedError


def native_token_bytes(d: Decoder, dtype: str) -> int:
    padded = -(-d.head_dim // 16) * 16
    return len(d.layers) * d.kv_heads * 2 * padded * (4 if dtype == "float32" else 2)


class NativeBackend:
    """Activations are float32. The cache is float16, except under float32 weights."""

    def __init__(self, decoder: Decoder, kernels: Kernels, pages: int, dtype: str) -> None:
        d = self._decoder = decoder
        if d.head_dim > MAX_HEAD_DIM:
            raise UnsupportedError(f"its kernels take heads of at most {MAX_HEAD_DIM}")
        self._kernels = kernels
        self._kept: list[Tensor] = []  # what the C structures point into
        size = pages * PAGE_TOKENS * native_token_bytes(d, dtype)
        self._cache = anonymous_memory(size, huge=False)
        self._embedding = d.embedding.weight.matrix
        packed_head = isinstance(d.head.weight, PackedTensor) and d.head.bias is None
        self._head: NativeMatrix | None = d.head.weight.matrix if packed_head else None

        queries = d.heads // d.kv_heads * d.head_dim
        if d.qkv_by_kv_head:
            stride = queries + 2 * d.head_dim
            layout = (stride, queries, queries + d.head_dim, stride)
        else:
            keys = d.heads * d.head_dim
            layout = (queries, keys, keys + d.kv_heads * d.head_dim, d.head_dim)
        self._model = CModel(
            (CLayer * len(d.layers))(*map(self._layer, d.layers)),
            self._floats(d.final_norm),
            self._floats(d.slopes),
            self._cache.ctypes.data,
            Format.F32 if dtype == "float32" else Format.F16,
            pages,
            *(len(d.layers), d.width, d.ffn, d.heads, d.kv_heads, d.head_dim),
            *((d.rotary.dim, d.rotary.adjacent) if d.rotary else (0, 0)),
            *layout,
            d.epsilon,
        )

    def hidden_states(self, chunks: list[Chunk]) -> Floats:
        tokens: list[int] = []
        spans, tables = array("i"), array("i")
        for chunk in chunks:
            spans.extend((len(tokens), chunk.size, chunk.start, len(tables)))
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
            tables.extend(chunk.sequence.pages[: pages_for(chunk.end)])
        hidden: Floats = self._embedding.rows_array(tokens)
        rotary = self._decoder.rotary
        angles = rotary.angles(chunks) if rotary else ()
        batch = CBatch(
            hidden.ctypes.data,
            *([table.ctypes.data for table in angles] or (None, None)),
            spans.buffer_info()[0],
            tables.buffer_info()[0],
            len(tokens),
            len(chunks),
        )
        kernels = self._kernels
        scratch = kernels.workspace(kernels.step_bytes(self._model, len(tokens)))
        kernels.step(kernels.context, self._model, batch, scratch)
        return hidden

    def logits(self, hidden: Floats) -> Floats:
        if self._head:
            return self._head.multiply_array(hidden)
        head = self._decoder.head
        with torch.inference_mode():
            logits: Floats = head(torch.from_numpy(hidden).to(head.weight.dtype)).float().numpy()
        return logits

    def _layer(self, layer: Layer) -> CLayer:
        norms = (layer.attention_norm, layer.mlp_norm, layer.q_norm, layer.k_norm)
        return CLayer(
            *map(self._floats, norms),
            tuple(map(self._matrix, layer.qkv)),
            self._matrix(layer.out),
            tuple(map(self._matrix, layer.gate_up)),
            self._matrix(layer.down),
            layer.window,
        )

    def _matrix(self, module: Any) -> CMatrix:
        struct = CMatrix.from_buffer_copy(module.weight.matrix.struct)
        struct.bias = self._floats(module.bias)
        return struct

    def _floats(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._kept.append(tensor.detach().float().contiguous())
        return self._kept[-1].data_ptr()
