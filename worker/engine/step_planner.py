"""What a step with live streams takes on besides their tokens: prompts, or else drafts."""

from worker.engine.batch import Chunk, RunnerTraits
from worker.engine.cost_model import Costs
from worker.engine.speculative.prompt_lookup import LONGEST, Guess

_DECODE_STEPS = 2.5  # that a stream may wait, however long they take
_MOST_PASSES = 6
_LEAST_GAIN = 1.03  # the estimates are no better than this


class Pacer:
    def __init__(self, traits: RunnerTraits, max_pause: float, max_batch: int) -> None:
        self.costs = Costs(traits)
        self._traits, self._max_pause = traits, max_pause
        self._most_rows = most_rows(max_batch)

    def allowance(self, decodes: list[Chunk]) -> float:
        """The work that may join these decodes."""
        work = self.costs.work(decodes)
        pause = max(self._max_pause, _DECODE_STEPS * self.costs.seconds(work))
        return self.costs.work_within(pause) - work

    def draft_lengths(self, decodes: list[Chunk], guesses: list[list[Guess]]) -> list[int]:
        """Those that promise the most tokens a second, which may be none at all."""
        likeliest = sorted(
            ((guess.chance, index) for index, own in enumerate(guesses) for guess in own),
            reverse=True,
        )[: self._most_rows - len(decodes)]
        tokens, work = float(len(decodes)), self.costs.work(decodes)
        best, taken = _LEAST_GAIN * tokens / self.costs.seconds(work), 0
        limit = work + self.allowance(decodes)
        for count, (chance, index) in enumerate(likeliest, 1):
            tokens += chance
            work += self._row(decodes[index])
            if work <= limit and (rate := tokens / self.costs.seconds(work)) > best:
                best, taken = rate, count
        lengths = [0] * len(decodes)
        for _, index in likeliest[:taken]:
            lengths[index] += 1
        return lengths

    def passes(self, decodes: list[Chunk], chances: dict[int, float], seconds: float) -> int:
        """Of a draft model that takes this long, and whose guesses for some decodes are so good."""
        tokens, work = float(len(decodes)), self.costs.work(decodes)
        rows = sum(self._row(decodes[index]) for index in chances)
        best, passes = _LEAST_GAIN * tokens / self.costs.seconds(work), 0
        most = (self._most_rows - len(decodes)) // len(chances) if chances else 0
        for count in range(1, min(most, _MOST_PASSES) + 1):
            tokens += sum(chance**count for chance in chances.values())
            rate = tokens / (self.costs.seconds(work + count * rows) + count * seconds)
            if rate > best:
                best, passes = rate, count
        return passes

    def _row(self, decode: Chunk) -> float:
        return self._traits.cost_at(decode.start) + self._traits.head_cost


def most_rows(max_batch: int) -> int:
    """Of a step of decodes and their drafts."""
    return max(max_batch, LONGEST)
