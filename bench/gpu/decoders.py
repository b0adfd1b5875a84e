"""Build decoder specs with random weights, and runners for them, without any checkpoint."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.gpu.random_codes import random_codes
from worker.kv_cache.spec import plan_layout
from worker.model.rope import Rotary
from worker.model.spec import (
    MLP,
    Attention,
    CausalConv,
    Decoder,
    Heads,
    Layer,
    LinearAttention,
    MoE,
    Norm,
    Projection,
    Residual,
    Vector,
)
from worker.quantization.linear.base import Matrix
from worker.quantization.linear.bnb import Nf4Matrix
from worker.quantization.linear.tensor import PackedTensor
from worker.quantization.linear.torch_codes import CodedMatrix
from worker.runners.backends.torch.backend import TorchBackend
from worker.runners.backends.torch.caches import torch_cache_specs
from worker.runners.backends.torch.kernel_selection import SelectedKernels, select_kernels
from worker.runners.checks import Check
from worker.runners.fused import FusedRunner
from worker.sampling.gpu import GpuLogits, make_cpu_logits

FLOATS = "floats"
BITSANDBYTES_NF4 = "NF4 of bitsandbytes"


@dataclass(frozen=True)
class Shape:
    """This describes a model like GLM-4, which may also have experts or recurrent layers."""

    weight_format: str  # This is one of the two above, or a name in `random_codes.FORMATS`.
    hidden_size: int = 64
    intermediate_size: int = 64
    num_layers: int = 2
    num_heads: int = 2
    num_kv_heads: int = 1
    head_dim: int = 32
    vocab_size: int = 96
    num_experts: int = 0
    is_hybrid: bool = False  # Every other layer then has the gated delta rule.
    # Drawing billions of codes would take minutes, so matrices of one size may be copies.
    repeats_weights: bool = False


@dataclass(frozen=True)
class Limits:
    """These say how much a runner must hold."""

    max_rows: int
    context_length: int
    num_pages: int


class DecoderBuilder:
    """Builders of one shape give the same weights, whatever their types and devices are."""

    def __init__(self, shape: Shape, dtype: torch.dtype, devices: Sequence[str]) -> None:
        self._shape = shape
        self._dtype = dtype
        self._devices = [torch.device(device) for device in devices]
        self._device = self._devices[0]
        self._matrices: dict[tuple[int, int], Matrix] = {}

    def build(self) -> Decoder:
        shape = self._shape
        torch.manual_seed(0)
        table = self._floats(shape.vocab_size, shape.hidden_size)
        lm_head = self._floats(shape.vocab_size, shape.hidden_size)
        final_norm = self._norm(shape.hidden_size)
        layers = []
        for index in range(shape.num_layers):
            self._device = self._devices[index * len(self._devices) // shape.num_layers]
            is_recurrent = shape.is_hybrid and index % 2 == 0
            layers.append(
                Layer(
                    mixer=self._delta_rule() if is_recurrent else self._attention(),
                    mixer_residual=Residual(self._norm(shape.hidden_size), None),
                    mlp=None if shape.num_experts else self._mlp(),
                    moe=self._moe() if shape.num_experts else None,
                    feed_forward_residual=Residual(self._norm(shape.hidden_size), None),
                    parallel=False,
                )
            )
        return Decoder(
            table, tuple(layers), final_norm, lm_head, embedding_scale=shape.hidden_size**0.5
        )

    def _attention(self) -> Attention:
        shape = self._shape
        q_size = shape.num_heads * shape.head_dim
        kv_size = shape.num_kv_heads * shape.head_dim
        qkv = tuple(
            self._linear(size, shape.hidden_size, has_bias=True)
            for size in (q_size, kv_size, kv_size)
        )
        q_stride = q_size // shape.num_kv_heads
        offsets = (q_stride, q_size, q_size + kv_size, shape.head_dim)
        heads = Heads(shape.num_heads, shape.num_kv_heads, shape.head_dim, *offsets)
        rope = {"rope_type": "default", "rope_theta": 10_000}
        return Attention(
            qkv,
            self._linear(shape.hidden_size, q_size),
            heads,
            scale=shape.head_dim**-0.5,
            rotary=Rotary(shape.head_dim // 2, True, rope, 8192),
        )

    def _delta_rule(self) -> LinearAttention:
        shape = self._shape
        size = shape.num_heads * shape.head_dim
        sizes = [3 * size, size, shape.num_heads, shape.num_heads]
        conv, gate, a, b = torch.arange(sum(sizes)).to(self._device).split(sizes)
        return LinearAttention(
            inputs=tuple(self._linear(each, shape.hidden_size) for each in sizes),
            conv=CausalConv(Vector("", self._random(3 * size, 1, 4)), None, True),
            out=self._linear(shape.hidden_size, size),
            num_heads=shape.num_heads,
            num_key_heads=shape.num_heads,
            key_dim=shape.head_dim,
            conv_columns=conv,
            gate_columns=gate,
            a_columns=a,
            b_columns=b,
            q_offset=0,
            k_offset=size,
            v_offset=2 * size,
            a_log=Vector("", self._random(shape.num_heads) - 2),
            dt_bias=Vector("", self._random(shape.num_heads)),
            skip=None,
            norm=self._norm(shape.head_dim),
            gate_before_norm=False,
        )

    def _mlp(self) -> MLP:
        hidden, inner = self._shape.hidden_size, self._shape.intermediate_size
        up = (self._linear(inner, hidden), self._linear(inner, hidden))
        return MLP(up, self._linear(hidden, inner), "silu", gate_half=0)

    def _moe(self) -> MoE:
        experts = tuple(self._mlp() for _ in range(self._shape.num_experts))
        router = self._floats(len(experts), self._shape.hidden_size)
        return MoE(router, experts, top_k=2, sigmoid=False, renormalize=True)

    def _linear(self, num_outputs: int, num_inputs: int, has_bias: bool = False) -> Projection:
        if self._shape.weight_format == FLOATS:
            weight = self._floats(num_outputs, num_inputs).weight
        else:
            weight = PackedTensor(self._matrix(num_outputs, num_inputs), self._dtype, False)
        bias = self._random(num_outputs) / 4 if has_bias else None
        return Projection("", None, num_inputs, num_outputs, weight, bias)

    def _matrix(self, num_outputs: int, num_inputs: int) -> Matrix:
        size = (num_outputs, num_inputs)
        if self._shape.weight_format == BITSANDBYTES_NF4:
            return Nf4Matrix.from_floats(self._floats(*size).weight, self._dtype)
        if not (self._shape.repeats_weights and size in self._matrices):
            codes = random_codes(self._shape.weight_format, *size)
            self._matrices[size] = CodedMatrix(codes, self._device, self._dtype)
            return self._matrices[size]
        return copy.deepcopy(self._matrices[size])

    def _floats(self, num_outputs: int, num_inputs: int) -> Projection:
        weight = self._random(num_outputs, num_inputs).div_(num_inputs**0.5)
        return Projection("", None, num_inputs, num_outputs, weight, None)

    def _norm(self, size: int) -> Norm:
        return Norm("", size, 1 + self._random(size) / 8, None, 1e-5, subtract_mean=False)

    def _random(self, *size: int) -> Tensor:
        if self._shape.repeats_weights:
            return torch.randn(size, dtype=self._dtype, device=self._device)
        return torch.randn(size).to(self._device, self._dtype)


def half_precision(device: str) -> torch.dtype:
    major, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if major >= 8 else torch.float16


def build_runner(decoder: Decoder, limits: Limits) -> tuple[FusedRunner[Tensor], list[Check]]:
    """Set the torch backend up as start-up does. On the CPU, all its kernels are plain torch."""
    is_cuda = decoder.embedding.weight.device.type == "cuda"
    layout = plan_layout(torch_cache_specs(decoder), limits.context_length, limits.max_rows)
    kernels, checks = (
        select_kernels(decoder, limits.max_rows) if is_cuda else (SelectedKernels(), [])
    )
    num_state_slots = 2 * limits.max_rows
    make_logits = GpuLogits if is_cuda else make_cpu_logits
    backend = TorchBackend(decoder, layout, limits.num_pages, num_state_slots, kernels, make_logits)
    if is_cuda:
        checks.append(backend.capture_graphs(limits.max_rows, limits.context_length))
    return FusedRunner(decoder, backend, num_state_slots), checks


def require_passed(checks: list[Check]) -> str:
    """Raise if a start-up check has failed. Return what the others have to say."""
    if failed := [f"{check.name}: {check.detail}" for check in checks if not check.passed]:
        raise AssertionError("; ".join(failed))
    return "\n".join(f"{c.name}: {c.detail}" for c in checks if c.detail != "in use")
