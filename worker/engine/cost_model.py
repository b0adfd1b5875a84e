"""How long a step will take, going by the steps so far."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, log2

from worker.engine.batch import Chunk, RunnerTraits

_MEMORY = 0.7  # of a class's average, at each new step
_CLASSES_PER_DOUBLING = 2
_STALE_STEPS = 256


@dataclass
class _Class:
    work: float
    seconds: float
    last_step: int


class Costs:
    """Steps of similar work form a class. The estimate is a line from each class to the next.

    No formula would do: a few rows cost hardly more than one where memory is the limit, and each
    has its price where arithmetic is. A class that has not occurred for long is forgotten, since
    one slow step could otherwise keep it from ever being tried again.
    """

    def __init__(self, traits: RunnerTraits) -> None:
        self._traits = traits
        self._classes: dict[int, _Class] = {}
        self._steps = 0
        self._works: list[float] = []
        self._times: list[float] = []

    def knows(self, work: float) -> bool:
        """Whether a step has been timed that was not much larger."""
        return bool(self._works) and self._works[0] <= 4 * work

    def work(self, chunks: Iterable[Chunk]) -> float:
        """In first tokens of a prompt."""
        head = self._traits.head_cost
        return sum(c.size * self._traits.cost_at(c.start) + c.rows * head for c in chunks)

    def note(self, work: float, seconds: float) -> None:
        self._steps += 1
        key = round(_CLASSES_PER_DOUBLING * log2(work))
        own = self._classes.setdefault(key, _Class(work, seconds, 0))
        own.work = _MEMORY * own.work + (1 - _MEMORY) * work
        own.seconds = _MEMORY * own.seconds + (1 - _MEMORY) * min(seconds, 2 * own.seconds)
        own.last_step, largest = self._steps, max(self._classes)
        self._classes = {
            key: each
            for key, each in sorted(self._classes.items())
            if key == largest or self._steps - each.last_step < _STALE_STEPS
        }
        self._works = [each.work for each in self._classes.values()]
        self._times = [each.seconds for each in self._classes.values()]
        for at in reversed(range(len(self._times) - 1)):  # less work cannot take longer
            self._times[at] = min(self._times[at], self._times[at + 1])

    def seconds(self, work: float) -> float:
        return _along(self._works, self._times, work) if self._works else inf

    def work_within(self, seconds: float) -> float:
        return _along(self._times, self._works, seconds) if self._works else 0.0


def _along(xs: list[float], ys: list[float], x: float) -> float:
    """Level before the first point, and in proportion beyond the last."""
    at = bisect_left(xs, x)
    if at == len(xs):
        return ys[-1] * x / xs[-1]
    if at == 0:
        return ys[0]
    return ys[at - 1] + (ys[at] - ys[at - 1]) * (x - xs[at - 1]) / (xs[at] - xs[at - 1])
