"""The cost model estimates how long a step will take, from the steps that have been timed."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, log2

from worker.engine.batch import Chunk
from worker.engine.runner import RunnerTraits
from worker.engine.scheduled_chunk import ScheduledChunk

# A step moves an estimate by these shares of its error.
_NEW_BUCKET_WEIGHT = 0.5
_BUCKET_WEIGHT = 0.04
_SHARED_WEIGHT = 0.25
_NEW_BUCKET_STEPS = 4  # Until it has had this many steps, a bucket's errors are its own.
_BUCKETS_PER_DOUBLING = 2
_STALE_STEPS = 256
_OUTLIER_FACTOR = 2  # A step counts as at most this many times its estimate.
_EXTRAPOLATION_FACTOR = 4


@dataclass
class _Bucket:
    """A bucket holds the moving averages of steps with similar work."""

    work: float
    seconds: float
    num_steps: int = 0
    last_step: int = 0


class CostModel:
    """The cost model estimates a step's time, by interpolating between buckets of measured steps.

    One unit of work is the cost of a token at position 0. No formula could turn work into seconds:
    the time is nearly flat while a step is memory-bound, and linear once it is compute-bound. A
    bucket that has not been used for long is forgotten, since one slow step could otherwise keep
    its size from ever being tried again.

    A shared machine's speed changes by more than a draft token costs. So most of a step's error
    moves all the recent buckets together, and the ratios between them change slowly.
    """

    def __init__(self, traits: RunnerTraits) -> None:
        self._traits = traits
        self._buckets: dict[int, _Bucket] = {}
        self._num_steps = 0
        # These two lists are the points of the curve, in ascending order.
        self._works: list[float] = []
        self._seconds: list[float] = []

    def work_of(self, chunks: Iterable[Chunk | ScheduledChunk]) -> float:
        work = 0.0
        for chunk in chunks:
            layers_cost = chunk.size * self._traits.token_cost(chunk.start)
            work += layers_cost + chunk.num_logits * self._traits.lm_head_cost
        return work

    def can_estimate(self, work: float) -> bool:
        """Return True if a step has been timed that was not much larger than this."""
        return bool(self._works) and self._works[0] <= _EXTRAPOLATION_FACTOR * work

    def seconds_for(self, work: float) -> float:
        if not self._works:
            return inf
        return _interpolate(self._works, self._seconds, work)

    def work_within(self, seconds: float) -> float:
        if not self._works:
            return 0.0
        return _interpolate(self._seconds, self._works, seconds)

    def record(self, work: float, seconds: float) -> None:
        """Take the measured time of a step."""
        self._num_steps += 1
        key = round(_BUCKETS_PER_DOUBLING * log2(work))
        bucket = self._buckets.setdefault(key, _Bucket(work, seconds))
        if self._is_stale(bucket):
            bucket.num_steps = 0
        bucket.last_step = self._num_steps
        error = min(seconds / bucket.seconds, _OUTLIER_FACTOR)
        weight = _NEW_BUCKET_WEIGHT
        if bucket.num_steps >= _NEW_BUCKET_STEPS:
            weight = _BUCKET_WEIGHT
            for other in self._buckets.values():
                if not self._is_stale(other):
                    other.seconds *= error**_SHARED_WEIGHT
        bucket.seconds *= error**weight
        bucket.work += weight * (work - bucket.work)
        bucket.num_steps += 1
        self._forget_stale_buckets()
        self._rebuild_curve()

    def _is_stale(self, bucket: _Bucket) -> bool:
        return self._num_steps - bucket.last_step >= _STALE_STEPS

    def _forget_stale_buckets(self) -> None:
        """Drop the buckets that are out of date, except the largest, which anchors the curve."""
        largest = max(self._buckets)
        for key, bucket in list(self._buckets.items()):
            if key != largest and self._is_stale(bucket):
                del self._buckets[key]

    def _rebuild_curve(self) -> None:
        buckets = [self._buckets[key] for key in sorted(self._buckets)]
        self._works = [bucket.work for bucket in buckets]
        self._seconds = [bucket.seconds for bucket in buckets]
        # Less work cannot take longer.
        for index in reversed(range(len(buckets) - 1)):
            self._seconds[index] = min(self._seconds[index], self._seconds[index + 1])


def _interpolate(xs: list[float], ys: list[float], x: float) -> float:
    """Interpolate linearly. The curve is flat before its first point and proportional after."""
    right = bisect_left(xs, x)
    if right == len(xs):
        return ys[-1] * x / xs[-1]
    if right == 0:
        return ys[0]
    left = right - 1
    return ys[left] + (ys[right] - ys[left]) * (x - xs[left]) / (xs[right] - xs[left])
