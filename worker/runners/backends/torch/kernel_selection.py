"""A Triton kernel is used only if it agrees with plain torch on the user's own GPU.

Each distinct shape in the model is tried, which also compiles the kernels that requests will need.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from worker.engine.batch import Chunk, ForwardBatch, page_tables_on
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.kv_cache.spec import CacheGroup
from worker.model import reference
from worker.model.reference.kv_cache import from_rows, to_rows
from worker.model.spec import MLP, Attention, Decoder, Norm, Projection, Recurrent, find_parts
from worker.runners.backends.torch import comparison
from worker.runners.backends.torch.attention import GatheredAttention
from worker.runners.backends.torch.caches import torch_cache_dtype
from worker.runners.backends.torch.device_batch import AttentionMetadata, DeviceBatch, StagedBatch
from worker.runners.backends.torch.matmul_selection import MatmulSelector
from worker.runners.backends.torch.recurrent import (
    RecurrentKernel,
    RecurrentMetadata,
    RecurrentRun,
    recur_sequentially,
)
from worker.runners.backends.torch.triton_import import import_kernel
from worker.runners.checks import Check, check_fast_path
from worker.sequence import SequenceInfo

PartT = TypeVar("PartT")
KernelT = TypeVar("KernelT")
# Given a layer, its queries and its cache, this returns the attention's output.
LayerAttention = Callable[[Attention, Tensor, Tensor], Tensor]
# This prepares attention for one step, device and KV cache group.
AttentionKernel = Callable[[AttentionMetadata], LayerAttention]

_NUM_ROWS = 3
# These are three decodes, and a prefill after a cached prefix.
_ATTENTION_SPANS = ((299, 300), (0, 1), (40, 41), (150, 170))
# These are a new prompt, a decode, a draft, and a short chunk after a cached prefix.
_RECURRENT_RUNS = [
    RecurrentRun(0, 6, state_slot=2, is_first=True, updates_state=True),
    RecurrentRun(6, 1, state_slot=0, is_first=False, updates_state=True),
    RecurrentRun(7, 3, state_slot=3, is_first=False, updates_state=False),
    RecurrentRun(10, 2, state_slot=1, is_first=False, updates_state=True),
]


@dataclass(frozen=True)
class SelectedKernels:
    """These are the kernels that the torch backend calls. The defaults are plain torch."""

    operations: reference.Operations = reference.TORCH_OPERATIONS
    attention: AttentionKernel = GatheredAttention
    recurrence: RecurrentKernel = recur_sequentially


def select_kernels(
    decoder: Decoder, max_rows: int, has_int8_cache: bool = False
) -> tuple[SelectedKernels, list[Check]]:
    """Try each Triton kernel. One that fails is replaced by plain torch, and the others stay."""
    trials = KernelTrials(decoder, has_int8_cache)
    checks: list[Check] = []

    def select(title: str, path: str, trial: Callable[[KernelT], None], plain: KernelT) -> KernelT:
        kernel = plain

        def import_and_try() -> str:
            nonlocal kernel
            candidate = import_kernel(path)
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                trial(candidate)
            kernel = candidate
            return "in use"

        checks.append(check_fast_path(f"Triton {title} = torch", import_and_try))
        return kernel

    plain = SelectedKernels()
    plain_ops = plain.operations
    operations = reference.Operations(
        select("norms", "elementwise.add_norm", trials.add_norm, plain_ops.add_norm),
        select("activation", "elementwise.activate", trials.activate, plain_ops.activate),
        select(
            "rotary",
            "elementwise.rope_and_store_kv",
            trials.rope_and_store_kv,
            plain_ops.rope_and_store_kv,
        ),
    )
    attention = select("attention", "attention.PagedAttention", trials.attention, plain.attention)
    recurrence = plain.recurrence
    if trials.recurrent_mixers:
        recurrence = select("recurrence", "recurrent.recur", trials.recurrence, recurrence)
    matmuls = MatmulSelector(decoder.embedding.weight.dtype, max_rows, as_graph=True)
    operations = matmuls.select_for_decoder(decoder, operations)
    return SelectedKernels(operations, attention, recurrence), checks + matmuls.checks


class KernelTrials:
    """These trials compare Triton kernels with plain torch. A mismatch raises."""

    def __init__(self, decoder: Decoder, has_int8_cache: bool = False) -> None:
        self._decoder = decoder
        self._dtype = decoder.embedding.weight.dtype
        self._cache_dtype = torch_cache_dtype(decoder, has_int8_cache)
        self._attentions = _one_of_each(decoder.attentions, _attention_shape)
        mixers = [layer.mixer for layer in decoder.layers if isinstance(layer.mixer, Recurrent)]
        self.recurrent_mixers = _one_of_each(mixers, _recurrent_shape)

    def add_norm(self, kernel: reference.AddNorm) -> None:
        for norm in _one_of_each(find_parts(self._decoder, Norm), _norm_shape):
            # The offset gives the rows a mean, which only a LayerNorm may remove.
            residual = self._random(norm.weight.device, _NUM_ROWS, len(norm.weight)) + 0.5
            addend = self._random(norm.weight.device, _NUM_ROWS, len(norm.weight)) + 0.5
            for update in (addend, None):
                actual = kernel(residual, update, 0.7, norm)
                self._require_close(actual, reference.add_norm(residual, update, 0.7, norm))

    def activate(self, kernel: reference.Activate) -> None:
        for mlp in _one_of_each(find_parts(self._decoder, MLP), _mlp_shape):
            up_outputs = self._random_outputs(mlp.up)
            self._require_close([kernel(mlp, up_outputs)], [reference.activate(mlp, up_outputs)])

    def rope_and_store_kv(self, kernel: reference.RopeAndStoreKV) -> None:
        storing = [a for a in find_parts(self._decoder, Attention) if a.kv_source is None]
        for attention in _one_of_each(storing, _attention_shape):
            inputs = self._upload(_random_batch([(17, 17 + _NUM_ROWS)]), attention)
            slots = inputs.attention[0].slots
            angles = reference.layer_angles(self._decoder, attention, inputs.angles)
            qkv_outputs = self._random_outputs(attention.qkv)
            queries, keys, values = reference.split_heads(attention, qkv_outputs)
            rotated = []
            cached = []
            for function in (kernel, reference.rope_and_store_kv):
                zeros = values.new_zeros(2, 2 * PAGE_SIZE, *values.shape[1:])
                cache = to_rows(zeros, self._cache_dtype)
                rotated.append(function(attention, queries, keys, values, angles, cache, slots))
                cached.append(from_rows(cache, attention.heads.head_dim, torch.float32))
            self._require_close(rotated[:1], rotated[1:])
            self._require_close(cached[:1], cached[1:], self._cache_dtype)

    def attention(
        self, kernel: AttentionKernel, spans: Iterable[tuple[int, int]] = _ATTENTION_SPANS
    ) -> None:
        batch = _random_batch(spans)
        for attention in self._attentions:
            heads = attention.heads
            device = reference.mixer_device(attention)
            [metadata] = self._upload(batch, attention).attention
            queries = self._random(device, batch.num_tokens, heads.num_heads, heads.head_dim)
            queries = queries * (2 / attention.scale / heads.head_dim**0.5)
            num_slots = len(metadata.tables) * PAGE_SIZE
            vectors = self._random(device, 2, num_slots, heads.num_kv_heads, heads.head_dim)
            for chunk in batch.chunks:
                _poison_unreadable_slots(vectors, chunk, metadata.group)
            cache = to_rows(vectors, self._cache_dtype)
            stored = from_rows(cache, heads.head_dim, torch.float32).float()
            expected = GatheredAttention(metadata)(attention, queries.float(), stored)
            self._require_close([kernel(metadata)(attention, queries, cache)], [expected])

    def recurrence(self, kernel: RecurrentKernel) -> None:
        for mixer in self.recurrent_mixers:
            device = reference.mixer_device(mixer)
            width = sum(projection.out_features for projection in mixer.inputs)
            last_run = _RECURRENT_RUNS[-1]
            projected = self._random(device, last_run.first_row + last_run.num_tokens, width)
            states = torch.randn(len(_RECURRENT_RUNS), mixer.state_size).to(device)
            metadata = RecurrentMetadata.upload(_RECURRENT_RUNS, device)
            outcomes = []
            for function in (kernel, recur_sequentially):
                new_states = states.clone()
                results = function(mixer, projected, new_states, metadata)
                outcomes.append((results, new_states))
            actual, expected = outcomes
            self._require_close(actual, expected)

    def _upload(self, batch: ForwardBatch, attention: Attention) -> DeviceBatch:
        groups = (CacheGroup(attention.sliding_window or None),)
        return StagedBatch(self._decoder, groups, batch).upload(reference.mixer_device(attention))

    def _random(self, device: torch.device, *shape: int) -> Tensor:
        return torch.randn(shape).to(device, self._dtype)

    def _random_outputs(self, projections: tuple[Projection, ...]) -> list[Tensor]:
        outputs = []
        for projection in projections:
            device = projection.weight.device
            outputs.append(2 * self._random(device, _NUM_ROWS, projection.out_features))
        return outputs

    def _require_close(
        self,
        actual: Iterable[Tensor],
        expected: Iterable[Tensor],
        stored_as: torch.dtype | None = None,
    ) -> None:
        for ours, plain in zip(actual, expected, strict=True):
            comparison.require_close(ours, plain, comparison.TOLERANCE[stored_as or self._dtype])


def _one_of_each(parts: list[PartT], shape_of: Callable[[PartT], Hashable]) -> list[PartT]:
    return list({shape_of(part): part for part in parts}.values())


def _norm_shape(norm: Norm) -> Hashable:
    has_bias = norm.bias is not None
    return norm.group_size, len(norm.weight), norm.subtract_mean, has_bias, norm.weight.device


def _mlp_shape(mlp: MLP) -> Hashable:
    gating = (mlp.gate_half, mlp.interleaved, mlp.clamped)
    return mlp.activation, gating, len(mlp.up), mlp.down.in_features, mlp.down.weight.device


def _recurrent_shape(mixer: Recurrent) -> Hashable:
    return (
        type(mixer).__name__,
        mixer.state_size,
        mixer.conv.num_channels,
        reference.mixer_device(mixer),
    )


def _attention_shape(attention: Attention) -> Hashable:
    return (
        attention.heads,
        attention.rotary,
        attention.scale,
        attention.softcap,
        attention.sliding_window,
        attention.alibi_slopes is None,
        attention.sinks is None,
        len(attention.qkv),
        attention.q_norm is None,
        attention.k_norm is None,
        reference.mixer_device(attention),
    )


def _random_batch(spans: Iterable[tuple[int, int]]) -> ForwardBatch:
    """Return a batch of sequences that end where these spans do, on shuffled pages."""
    spans = list(spans)
    page_counts = [pages_for(end) for _, end in spans]
    shuffled_pages = torch.randperm(sum(page_counts)).split(page_counts)
    chunks = []
    for (start, end), pages in zip(spans, shuffled_pages, strict=True):
        tables = page_tables_on(pages.tolist())
        chunks.append(Chunk.of(SequenceInfo([0] * end), start, page_tables=tables))
    return ForwardBatch(tuple(chunks))


def _poison_unreadable_slots(cache: Tensor, chunk: Chunk, group: CacheGroup) -> None:
    """Put NaN where a kernel must not read: after a sequence's end, and before its window."""
    [table] = chunk.page_tables
    last_page_start = table[-1] * PAGE_SIZE
    end_slot = last_page_start + (chunk.end - 1) % PAGE_SIZE + 1
    cache[:, end_slot : last_page_start + PAGE_SIZE] = torch.nan
    for page in table[: group.first_page(chunk.start)]:
        cache[:, page * PAGE_SIZE : (page + 1) * PAGE_SIZE] = torch.nan
