"""Which of the Triton kernels to use: those that agree with plain torch on this very GPU.

Each kind of part that the model has is tried, which also compiles what requests will need.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TypeVar

import torch
from torch import Tensor

from worker.engine.batch import Chunk
from worker.engine.sequence import Sequence
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.model import reference
from worker.model.spec import MLP, Attention, Decoder, Norm, Projection, find_parts
from worker.runners.backends.torch.attention import GatheredAttention
from worker.runners.backends.torch.device_batch import DeviceBatch, Layout
from worker.runners.checks import Check, compare

T = TypeVar("T")
# For a step's inputs on one device: from a layer's queries and its cache, to its mixed values.
StepAttention = Callable[[DeviceBatch], Callable[[Attention, Tensor, Tensor], Tensor]]

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of a row's length
_ROWS = 3
_SPANS = ((299, 300), (0, 1), (40, 41), (150, 170))  # three decodes, and a prefill after a prefix


@dataclass(frozen=True)
class SelectedKernels:
    operations: reference.Operations = reference.PLAIN
    attention: StepAttention = GatheredAttention


def select_kernels(d: Decoder) -> tuple[SelectedKernels, list[Check]]:
    trials, chosen, checks = KernelTrials(d), {}, []
    for title, module, name, trial in (
        ("norms", "elementwise", "add_norm", trials.add_norm),
        ("activation", "elementwise", "activate", trials.activate),
        ("rotary", "elementwise", "rope_and_store_kv", trials.place),
        ("attention", "attention", "PagedAttention", trials.attention),
    ):

        def adopt(
            module: str = module, name: str = name, trial: Callable[..., None] = trial
        ) -> str:
            piece = getattr(import_module(f"worker.runners.backends.triton.{module}"), name)
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                trial(piece)
            chosen[name] = piece
            return "in use"

        checks.append(compare(f"Triton {title} = torch", adopt))
    attention = chosen.pop("PagedAttention", GatheredAttention)
    return SelectedKernels(reference.Operations(**chosen), attention), checks


class KernelTrials:
    """Each raises unless a piece gives what its plain twin does, on random values."""

    def __init__(self, d: Decoder) -> None:
        self._d, self._dtype = d, d.embedding.weight.dtype
        self._attentions = _kinds(
            find_parts(d, Attention),
            lambda a: (
                (
                    a.heads,
                    a.rotary,
                    a.scale,
                    a.softcap,
                    a.sliding_window,
                    a.alibi_slopes is None,
                    len(a.qkv),
                ),
                (a.q_norm is None, a.k_norm is None, a.out.weight.device),
            ),
        )

    def add_norm(self, piece: Callable[..., tuple[Tensor, Tensor]]) -> None:
        for n in _kinds(
            find_parts(self._d, Norm),
            lambda n: (
                n.group_size,
                len(n.weight),
                n.subtract_mean,
                n.bias is None,
                n.weight.device,
            ),
        ):
            x, added = (self._noise(n.weight, _ROWS, len(n.weight)) + 0.5 for _ in range(2))
            for result in (added, None):
                self._same(piece(x, result, 0.7, n), reference.add_norm(x, result, 0.7, n))

    def activate(self, piece: Callable[..., Tensor]) -> None:
        for part in _kinds(
            find_parts(self._d, MLP),
            lambda p: (
                p.activation,
                p.gate_half,
                len(p.up),
                p.down.in_features,
                p.down.weight.device,
            ),
        ):
            up = self._outputs(part.up, _ROWS)
            self._same([piece(part, up)], [reference.activate(part, up)])

    def place(self, piece: Callable[..., Tensor]) -> None:
        for a in self._attentions:
            inputs = Layout(self._d, _chunks([(17, 17 + _ROWS)])).send(a.out.weight.device)
            heads = reference.split_heads(a, self._outputs(a.qkv, _ROWS))
            angles, results = reference.layer_angles(self._d, a, inputs.angles), []
            for place in (piece, reference.rope_and_store_kv):
                cache = heads[2].new_zeros(2, 2 * PAGE_SIZE, *heads[2].shape[1:])
                results.append((place(a, *heads, angles, cache, inputs.slots), cache))
            self._same(*results)

    def attention(self, piece: StepAttention, spans: Iterable[tuple[int, int]] = _SPANS) -> None:
        chunks = _chunks(spans)
        for a in self._attentions:
            h, weight = a.heads, a.out.weight
            inputs = Layout(self._d, chunks).send(weight.device)
            noise = partial(self._noise, weight)
            q = noise(len(inputs.tokens), h.num_heads, h.head_dim) * (2 / a.scale / h.head_dim**0.5)
            cache = noise(2, len(inputs.tables) * PAGE_SIZE, h.num_kv_heads, h.head_dim)
            for chunk in chunks:  # what no one has written must not be read
                last = chunk.sequence.pages[-1] * PAGE_SIZE
                cache[:, last + (chunk.end - 1) % PAGE_SIZE + 1 : last + PAGE_SIZE] = torch.nan
            exact = GatheredAttention(inputs)(a, q.float(), cache.float())
            self._same([piece(inputs)(a, q, cache)], [exact])

    def _noise(self, beside: Tensor, *shape: int) -> Tensor:
        return torch.randn(shape).to(beside.device, self._dtype)

    def _outputs(self, projections: tuple[Projection, ...], rows: int) -> list[Tensor]:
        return [2 * self._noise(p.weight, rows, p.out_features) for p in projections]

    def _same(self, actual: Iterable[Tensor], expected: Iterable[Tensor]) -> None:
        for ours, plain in zip(actual, expected, strict=True):
            errors = (ours.float() - plain.float()).norm(dim=-1)
            worst = float((errors / plain.float().norm(dim=-1).clamp(min=1e-3)).max())
            if not worst <= _TOLERANCE[self._dtype]:
                raise ValueError(f"a row differs by {worst:.1e} of its length")


def _kinds(parts: list[T], kind: Callable[[T], object]) -> list[T]:
    return list({kind(part): part for part in parts}.values())


def _chunks(spans: Iterable[tuple[int, int]]) -> list[Chunk]:
    """Of sequences that end where the spans do, on shuffled pages."""
    chunks = [Chunk(Sequence([0] * end), start, end) for start, end in spans]
    counts = [pages_for(chunk.end) for chunk in chunks]
    for chunk, pages in zip(chunks, torch.randperm(sum(counts)).split(counts), strict=True):
        chunk.sequence.pages = pages.tolist()
    return chunks
