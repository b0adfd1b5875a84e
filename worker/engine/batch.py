"""What the scheduler and a runner say to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from worker.engine.sequence import Sequence
from worker.sampling.metadata import Logits
from worker.sampling.params import FloatArray


@dataclass(frozen=True, slots=True)
class Chunk:
    """Positions [start, end) of a sequence, to compute in this step.

    Its last positions may hold a `draft`: guesses at tokens that have not been drawn yet.
    """

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def tokens(self) -> list[int]:
        return [*self.sequence.tokens[self.start : self.end - len(self.draft)], *self.draft]

    @property
    def rows(self) -> int:
        """How many of its last positions have logits to draw from."""
        return max(0, self.end + 1 - len(self.sequence.tokens))

    @property
    def decodes(self) -> bool:
        """Whether all of them do."""
        return self.start + 1 == len(self.sequence.tokens)

    @property
    def scores(self) -> bool:
        return self.sequence.scored is not None


def adapters_of(chunks: list[Chunk]) -> list[int]:
    """For each token."""
    return [chunk.sequence.adapter for chunk in chunks for _ in range(chunk.size)]


@dataclass(frozen=True)
class RunnerTraits:
    """What a runner can do, as far as scheduling depends on it."""

    paged: bool = False  # the cache lives in the scheduler's pages, rather than in padded rows
    chunked: bool = False  # a prefill can be split over steps
    original_context: int | None = None  # past it, positions are encoded differently
    keeps_old_keys: bool = False  # when a sequence passes it, as dynamic NTK does
    verifies: bool = False  # it can take a draft
    reuses: bool = False  # it keeps prefixes of its own, outside the scheduler's pages
    # Rough proportions. What a step takes in seconds is measured.
    double_cost_depth: float = 1024  # attention makes a token this deep cost as much as two first
    head_cost: float = 0.0  # of a row of logits, in first tokens

    def cost_at(self, depth: int) -> float:
        return 1 + depth / self.double_cost_depth


# Receives the logits of consecutive positions, from the given one on, a few at a time.
Scorer = Callable[[Sequence, int, FloatArray], None]


class Runner(Protocol):
    name: str
    traits: RunnerTraits

    def run(self, chunks: list[Chunk], scorer: Scorer) -> Logits:
        """Compute the chunks; return the rows of each one in turn, valid until the next run.

        After an exception, any of the same chunks may be run again.
        """

    def reusable(self, sequence: Sequence, limit: int) -> int:
        """How many of the first `limit` tokens it has kept, outside the scheduler's pages."""

    def copy_page(self, source: int, target: int) -> None:
        """Only a paged runner is asked to."""

    def forget(self, sequence: Sequence) -> None:
        """Drop what is held for a sequence that has ended or was preempted."""
