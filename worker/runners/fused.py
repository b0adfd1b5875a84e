"""The fused runner: all chunks of a step in one pass, and logits only where they are needed."""

import math
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from worker.engine.batch import Chunk, Runner, RunnerTraits, Scorer
from worker.engine.sequence import Sequence
from worker.errors import GenerationError
from worker.model.spec import Decoder, Heads, MoE, Projection, find_parts
from worker.sampling.cpu import NO_LOGITS
from worker.sampling.metadata import Logits
from worker.sampling.params import SCORE_ROWS, FloatArray

Hidden = TypeVar("Hidden", FloatArray, Tensor)


class Backend(Protocol[Hidden]):
    attention_cost: float  # of one of its multiplications, in those of a product

    def hidden_states(self, chunks: list[Chunk]) -> Hidden:
        """Run all layers and the final norm: a row for each token of the chunks."""

    def logits(self, hidden: Hidden) -> Logits:
        """The logits of some of those rows."""

    def copy_page(self, source: int, target: int) -> None: ...


class FusedRunner(Generic[Hidden]):
    name = "fused"

    def __init__(self, decoder: Decoder, backend: Backend[Hidden]) -> None:
        rotary = next((rotary for rotary in decoder.rotaries if rotary.original_context), None)
        products = sum(map(_size, find_parts(decoder.layers, Projection)))
        for e in find_parts(decoder, MoE):
            products -= sum(map(_size, find_parts(e.experts[e.top_k :], Projection)))
        attention = sum(
            2 * heads.num_heads * heads.head_dim for heads in find_parts(decoder, Heads)
        )
        self.traits = RunnerTraits(
            paged=True,
            chunked=True,
            original_context=rotary.original_context if rotary else None,
            keeps_old_keys=bool(rotary and rotary.is_dynamic),
            verifies=True,
            double_cost_depth=products / attention / backend.attention_cost,
            head_cost=_size(decoder.lm_head) / products,
        )
        self._adapted = decoder.adapted
        self.backend: Backend[Hidden] = backend
        self.follower: Runner | None = None  # a draft model, whose cache has the same pages

    def run(self, chunks: list[Chunk], scorer: Scorer) -> Logits:
        hidden = self.backend.hidden_states(chunks)
        wanted: list[int] = []
        row = 0
        for chunk in chunks:
            for at in range(0, chunk.size if chunk.scores else 0, SCORE_ROWS):
                part = hidden[row + at : row + min(chunk.size, at + SCORE_ROWS)]
                with self._adapted([chunk.sequence.adapter]):
                    scorer(chunk.sequence, chunk.start + at, self.backend.logits(part).numpy())
            row += chunk.size
            wanted += range(row - chunk.rows, row)
            if not chunk.rows and not math.isfinite(hidden[row - 1].max()):
                # A NaN gets through masks to earlier positions, whose pages must not be shared.
                raise GenerationError("The model produced NaN or infinite values for this prompt.")
        if not wanted:
            return NO_LOGITS
        with self._adapted([chunk.sequence.adapter for chunk in chunks for _ in range(chunk.rows)]):
            return self.backend.logits(hidden if len(wanted) == row else hidden[wanted])

    def reusable(self, sequence: Sequence, limit: int) -> int:
        return 0

    def copy_page(self, source: int, target: int) -> None:
        self.backend.copy_page(source, target)
        if self.follower:
            self.follower.copy_page(source, target)

    def forget(self, sequence: Sequence) -> None:
        """All of a sequence's state is in its pages, which the scheduler takes back."""


def _size(p: Projection) -> int:
    return p.in_features * p.out_features
