"""The fused runner: all chunks of a step in one pass, and logits only where they are needed."""

import math
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from worker.engine.job import Logits
from worker.engine.sequence import Sequence
from worker.engine.step import SCORE_ROWS, Chunk, Runner, Scorer, Traits
from worker.errors import GenerationError
from worker.loading.model import Loaded
from worker.runners.fused.cpu import NativeBackend, native_token_bytes
from worker.runners.fused.cuda.backend import TorchBackend, torch_token_bytes
from worker.runners.fused.decoder import Decoder

Hidden = TypeVar("Hidden", Logits, Tensor)


class Backend(Protocol[Hidden]):
    def hidden_states(self, chunks: list[Chunk]) -> Hidden:
        """Run all layers and the final norm: a row for each token of the chunks."""

    def logits(self, hidden: Hidden) -> Logits:
        """The logits of some of those rows."""


def fused_token_bytes(decoder: Decoder, loaded: Loaded) -> int:
    """The cache that one token takes."""
    if loaded.kernels:
        return native_token_bytes(decoder, loaded.plan.dtype)
    return torch_token_bytes(decoder)


def fused_runner(decoder: Decoder, loaded: Loaded, pages: int, max_batch: int) -> Runner:
    dtype = loaded.plan.dtype
    if loaded.kernels:
        return FusedRunner(decoder, NativeBackend(decoder, loaded.kernels, pages, dtype))
    # bitsandbytes' int8 looks for outliers on the host, which no graph can capture.
    return FusedRunner(decoder, TorchBackend(decoder, pages, max_batch, dtype != "int8"))


class FusedRunner(Generic[Hidden]):
    name = "fused"

    def __init__(self, decoder: Decoder, backend: Backend[Hidden]) -> None:
        rotary = next((rotary for rotary in decoder.rotaries if rotary.original_context), None)
        self.traits = Traits(
            paged=True,
            chunked=True,
            original_context=rotary.original_context if rotary else None,
            keeps_old_keys=bool(rotary and rotary.follows_length),
        )
        self.backend: Backend[Hidden] = backend

    def run(self, chunks: list[Chunk], scorer: Scorer) -> list[Logits]:
        hidden = self.backend.hidden_states(chunks)
        last_rows, row = [], 0
        for chunk in chunks:
            for at in range(0, chunk.size if chunk.scores else 0, SCORE_ROWS):
                part = hidden[row + at : row + min(chunk.size, at + SCORE_ROWS)]
                scorer(chunk.sequence, chunk.start + at, self.backend.logits(part))
            row += chunk.size
            if chunk.samples:
                last_rows.append(row - 1)
            elif not math.isfinite(hidden[row - 1].max()):
                # A NaN gets through masks to earlier positions, whose pages must not be shared.
                raise GenerationError("The model produced NaN or infinite values for this prompt.")
        if not last_rows:
            return []
        needed = hidden if len(last_rows) == row else hidden[last_rows]
        return list(self.backend.logits(needed))

    def reusable(self, sequence: Sequence, limit: int) -> int:
        return 0

    def forget(self, sequence: Sequence) -> None:
        """All of a sequence's state is in its pages, which the scheduler takes back."""
