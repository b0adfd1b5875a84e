"""Guesses from a small model with the same vocabulary.

Its cache has the same pages as the served model's, so it shares prefixes along with that one. It
may lag a little, and what it never computed of a shared page only makes its guesses worse.
"""

import time
from dataclasses import dataclass
from itertools import accumulate

from worker.engine.batch import Chunk, Runner
from worker.engine.cost_model import Costs
from worker.engine.sequence import Sequence
from worker.sampling.metadata import SamplerOutput, SamplingMetadata, TokenParams

_LONGEST_LAG = 12  # tokens


@dataclass(frozen=True)
class LoadedDraftModel:
    runner: Runner
    context: int
    vocabulary: int  # that both models have


class DraftModel:
    def __init__(self, small: LoadedDraftModel) -> None:
        self._small = small
        self._computed: dict[Sequence, int] = {}
        self._costs = Costs(small.runner.traits)

    def can_guess(self, sequence: Sequence, count: int) -> bool:
        return sequence in self._computed and len(sequence.tokens) + count <= self._small.context

    def pass_seconds(self, sequences: int) -> float:
        """0 if that is not known, so that a guess is made and shows it."""
        return self._costs.seconds(sequences) if self._costs.knows(sequences) else 0.0

    def follow(self, chunks: list[Chunk]) -> None:
        """After a step. It catches up in batches, or as part of the next guess."""
        behind = []
        for chunk in chunks:
            sequence, start = chunk.sequence, self._computed.setdefault(chunk.sequence, chunk.start)
            end = min(sequence.computed, self._small.context)
            if end - start > _LONGEST_LAG:
                behind.append(Chunk(self._shadow(sequence, start, end + 1), start, end))
                self._computed[sequence] = end
        if behind:
            self._run(behind)

    def guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """One pass for each token. The sequences must have pages for that many more."""
        guesses: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        turn = {}
        for s in filter(counts.get, counts):
            start, end = min(self._computed[s], len(s.tokens) - 1), len(s.tokens)
            shadow, self._computed[s] = self._shadow(s, start, end), end
            turn[s] = Chunk(shadow, start, end, tuple(shadow.tokens[start + 1 :]))
            del shadow.tokens[start + 1 :]  # as a draft, the lag runs among the decodes
        while turn:
            last, turn = turn, {}
            for (s, chunk), token in zip(last.items(), self._run([*last.values()]), strict=True):
                if token is not None:
                    guesses[s].append(token)
                    if len(guesses[s]) < counts[s]:
                        chunk.sequence.tokens += [*chunk.draft, token]
                        turn[s] = Chunk(chunk.sequence, chunk.end, chunk.end + 1)
        return guesses

    def forget(self, sequence: Sequence) -> None:
        self._computed.pop(sequence, None)

    def _run(self, chunks: list[Chunk]) -> list[int | None]:
        """The likeliest token after each chunk that has logits, if the served model has it."""
        started, rows = time.perf_counter(), self._small.runner.run(chunks, lambda *_: None)
        lasts = [end - 1 for end in dict.fromkeys(accumulate(c.rows for c in chunks)) if end]
        drawn = rows.draw(lasts, [SamplingMetadata(TokenParams())] * len(lasts))
        self._costs.note(self._costs.work(chunks), time.perf_counter() - started)
        known = self._small.vocabulary
        return [
            d.token if isinstance(d, SamplerOutput) and d.token < known else None for d in drawn
        ]

    def _shadow(self, sequence: Sequence, start: int, end: int) -> Sequence:
        """A copy to run, in which the tokens from `start` on are ones that this model has."""
        last = self._small.vocabulary - 1
        own = [min(token, last) for token in sequence.tokens[start:end]]
        return Sequence([0] * start + own, pages=sequence.pages)
