"""The CPU back end: one call into the C kernels for all the layers of a step."""

import ctypes
from array import array
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from worker.engine.batch import Chunk, adapters_of
from worker.kernels import structures as c
from worker.kernels.library import Bytes, Floats, Kernels, anonymous_memory
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.loading.plan import QUANTIZED
from worker.lora.layers import LoRALayer
from worker.lora.weights import LoRAWeights
from worker.model import reference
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
from worker.quantization.linear.matrix import NativeMatrix, WeightFormat, low_rank_tiles
from worker.quantization.linear.tensor import PackedTensor
from worker.sampling.cpu import CpuLogits
from worker.sampling.metadata import Logits


def _token_bytes(a: Attention, dtype: str) -> int:
    padded = -(-a.heads.head_dim // 16) * 16
    return a.heads.num_kv_heads * 2 * padded * (4 if dtype == "float32" else 2)


def native_token_bytes(d: Decoder, dtype: str) -> int:
    return sum(_token_bytes(layer.mixer, dtype) for layer in d.layers)


class NativeBackend:
    """Activations are float32. The cache is float16, except under float32 weights."""

    def __init__(self, decoder: Decoder, kernels: Kernels, pages: int, dtype: str) -> None:
        d = self._decoder = decoder
        self._kernels, self._pages, self._dtype = kernels, pages, dtype
        self._kept: list[object] = []  # what the C structures point into
        self._caches: list[Bytes] = []  # [KV head, page, its bytes]
        self.attention_cost = 4.0 if dtype in QUANTIZED else 1.0
        self._embedding = self._packed(d.embedding)
        self._positions = d.position_embedding and self._packed(d.position_embedding)
        self._head = None if d.lm_head.forward else self._packed(d.lm_head)
        self._head_bias = None if d.lm_head.bias is None else d.lm_head.bias.float().numpy()
        self._model = c.Model(
            layers=(c.Layer * len(d.layers))(*map(self._layer, d.layers)),
            first_norm=self._norm(d.embedding_norm),
            final_norm=self._norm(d.final_norm),
            cache_format=WeightFormat.F32 if dtype == "float32" else WeightFormat.F16,
            pages=pages,
            depth=len(d.layers),
            width=d.hidden_size,
            angles=sum(rotary.dim for rotary in d.rotaries),
        )

    def hidden_states(self, chunks: list[Chunk]) -> Floats:
        d = self._decoder
        tokens: list[int] = []
        spans, tables = array("i"), array("i")
        for chunk in chunks:
            adapter = chunk.sequence.adapter
            spans.extend((len(tokens), chunk.size, chunk.start, len(tables), adapter))
            tokens += chunk.tokens
            tables.extend(chunk.sequence.pages[: pages_for(chunk.end)])
        hidden, angles = self._embedded(chunks, tokens), d.angles(chunks)
        hidden *= d.embedding_scale
        if self._positions:
            rows = [d.first_position + p for chunk in chunks for p in range(chunk.start, chunk.end)]
            hidden += self._positions.rows_array(rows)
        batch = c.Batch(
            hidden=hidden.ctypes.data,
            angles=angles.ctypes.data,
            chunks=spans.buffer_info()[0],
            page_tables=tables.buffer_info()[0],
            rows=len(tokens),
            chunk_count=len(chunks),
        )
        kernels = self._kernels
        scratch = kernels.workspace(kernels.step_bytes(self._model, len(tokens)))
        kernels.step(kernels.context, self._model, batch, scratch)
        hidden *= d.final_scale
        return hidden

    def logits(self, hidden: Floats) -> Logits:
        return CpuLogits(self._logits(hidden))

    def copy_page(self, source: int, target: int) -> None:
        for cache in self._caches:
            cache[:, target] = cache[:, source]

    def _embedded(self, chunks: list[Chunk], tokens: list[int]) -> Floats:
        if (own := self._decoder.embedding.forward) is None:
            return self._embedding.rows_array(tokens)
        with torch.inference_mode(), self._decoder.adapted(adapters_of(chunks)):
            return own(torch.tensor(tokens)).float().numpy()

    def _logits(self, hidden: Floats) -> Floats:
        d = self._decoder
        if self._head is None:
            with torch.inference_mode():
                return reference.logits(
                    d, torch.from_numpy(hidden).to(d.lm_head.weight.dtype)
                ).numpy()
        logits = self._head.multiply_array(hidden)
        if self._head_bias is not None:
            logits += self._head_bias
        if d.logit_softcap:
            np.tanh(logits * (d.logit_scale / d.logit_softcap), out=logits)
        if (factor := d.logit_softcap or d.logit_scale) != 1:
            logits *= factor
        return logits

    def _layer(self, layer: Layer) -> c.Layer:
        return c.Layer(
            attention=self._attention(layer.mixer),
            dense=self._dense(layer.mlp) if layer.mlp else c.Dense(),
            experts=self._experts(layer.moe) if layer.moe else c.Experts(),
            around_attention=self._branch(layer.mixer_residual),
            around_feed_forward=self._branch(layer.feed_forward_residual),
            parallel=layer.parallel,
        )

    def _attention(self, a: Attention) -> c.Attention:
        if a.heads.head_dim > c.MAX_HEAD_DIM:
            raise UnsupportedError(f"its kernels take heads of at most {c.MAX_HEAD_DIM}")
        cache = anonymous_memory(self._pages * PAGE_SIZE * _token_bytes(a, self._dtype), False)
        self._caches.append(cache.reshape(a.heads.num_kv_heads, self._pages, -1))
        return c.Attention(
            qkv=self._side_by_side(a.qkv),
            out=self._matrix(a.out),
            q_norm=self._norm(a.q_norm),
            k_norm=self._norm(a.k_norm),
            slopes=self._floats(a.alibi_slopes),
            cache=cache.ctypes.data,
            count=a.heads.num_heads,
            kv_count=a.heads.num_kv_heads,
            dim=a.heads.head_dim,
            q_stride=a.heads.q_stride,
            k_offset=a.heads.k_offset,
            v_offset=a.heads.v_offset,
            kv_stride=a.heads.kv_stride,
            rotary_dim=a.rotary.dim if a.rotary else 0,
            rotary_adjacent=bool(a.rotary and a.rotary.interleaved),
            first_angle=self._decoder.rotaries[a.rotary] if a.rotary else 0,
            window=a.sliding_window,
            scale=a.scale,
            cap=a.softcap,
            clip=a.clip_qkv,
        )

    def _dense(self, part: MLP) -> c.Dense:
        return c.Dense(
            up=self._side_by_side(part.up),
            down=self._matrix(part.down),
            activation=get_args(Activation).index(part.activation),
            activated=-1 if part.gate_half is None else part.gate_half,
        )

    def _experts(self, e: MoE) -> c.Experts:
        each = (c.Dense * len(e.experts))(*map(self._dense, e.experts))
        self._kept.append(each)
        return c.Experts(
            router=self._matrix(e.router),
            shared_gate=self._matrix(e.shared_gate) if e.shared_gate else c.Matrix(),
            each=ctypes.addressof(each),
            bias=self._floats(e.bias.values if e.bias else None),
            chosen=e.top_k,
            sigmoid=e.sigmoid,
            normalised=e.renormalize,
            scale=e.scale,
        )

    def _branch(self, b: Residual) -> c.Branch:
        return c.Branch(before=self._norm(b.pre_norm), after=self._norm(b.post_norm), scale=b.scale)

    def _norm(self, n: Norm | None) -> c.Norm:
        if n is None:
            return c.Norm()
        return c.Norm(
            weight=self._floats(n.weight),
            bias=self._floats(n.bias),
            size=len(n.weight),
            span=n.group_size,
            centred=n.subtract_mean,
            epsilon=n.epsilon,
        )

    def _side_by_side(self, projections: tuple[Projection, ...]) -> tuple[c.Matrix, ...]:
        matrices = tuple(map(self._matrix, projections))
        if len({self._packed(p).inputs_key for p in projections}) > 1:  # they share prepared inputs
            raise UnsupportedError(f"{projections[0].name} and its neighbours differ in type")
        return matrices

    def _matrix(self, p: Projection) -> c.Matrix:
        struct = c.Matrix.from_buffer_copy(self._packed(p).struct)
        struct.bias = self._floats(p.bias)
        if isinstance(p.forward, LoRALayer) and (adapters := self._decoder.adapters):
            deltas = (c.Delta * (len(adapters.names) + 1))()
            for index, change in p.forward.changes.items():
                deltas[index] = self._delta(change, f"the adapter {adapters.names[index]}", p.name)
            self._kept.append(deltas)
            struct.deltas = ctypes.addressof(deltas)
        return struct

    def _delta(self, change: LoRAWeights, who: str, name: str) -> c.Delta:
        a, b, more = change.a, change.b, (change.gain, change.offset, *change.saved.values())
        if a is None or b is None or len(a) > c.MAX_RANK or any(x is not None for x in more):
            raise UnsupportedError(f"{who} does more to {name} than add a thin product")
        # Equal in size, so that neither comes near float16's limits.
        balance = float((b.abs().max() / a.abs().max()).sqrt().nan_to_num(1, 1)) or 1
        form = WeightFormat.F32 if self._dtype == "float32" else WeightFormat.F16
        tiles = [
            low_rank_tiles(self._kernels, m if form == WeightFormat.F32 else m.half())
            for m in (a * balance, b / balance)
        ]
        self._kept.append(tiles)
        return c.Delta(a=tiles[0].data_ptr(), b=tiles[1].data_ptr(), format=form, rank=len(a))

    def _packed(self, p: Projection) -> NativeMatrix:
        """Routers and tables of positions are small, and were left as they came."""
        if isinstance(p.weight, PackedTensor) and isinstance(p.weight.matrix, NativeMatrix):
            matrix = p.weight.matrix
        else:
            matrix = NativeMatrix(self._kernels, p.weight.detach())
        if matrix.shape != (p.out_features, p.in_features):  # the kernels trust these sizes
            raise UnsupportedError(f"{p.name} does not have the shape that the code gives it")
        self._kept.append(matrix)
        return matrix

    def _floats(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._kept.append(floats := tensor.detach().float().contiguous())
        return floats.data_ptr()
