"""The draft planner decides how many draft tokens are worth verifying in a step."""

from worker.engine.cost_model import CostModel
from worker.engine.prefill_budget import spare_work
from worker.engine.runner import RunnerTraits
from worker.engine.scheduled_chunk import ScheduledChunk
from worker.engine.speculative.proposer import MAX_DRAFT_TOKENS, DraftToken

_MAX_DRAFT_MODEL_PASSES = 6
_MIN_SPEEDUP = 1.01  # The cost model is no more precise than this.


def max_decode_rows(max_batch_size: int) -> int:
    """Return the most rows that a step of decodes and their drafts may have."""
    return max(max_batch_size, MAX_DRAFT_TOKENS)


class DraftPlanner:
    """The planner chooses how many draft tokens a step verifies.

    It maximizes the expected tokens per second, which often means no draft at all.
    """

    def __init__(
        self, costs: CostModel, traits: RunnerTraits, max_pause: float, max_batch_size: int
    ) -> None:
        self._costs = costs
        self._traits = traits
        self._max_pause = max_pause
        self._max_rows = max_decode_rows(max_batch_size)

    def draft_lengths(
        self, decodes: list[ScheduledChunk], drafts: list[list[DraftToken]]
    ) -> list[int]:
        """Return how many tokens of each decode's draft to verify.

        Draft tokens are added likeliest first, and the count with the best rate wins.
        """
        candidates: list[tuple[float, int]] = []
        for index, draft in enumerate(drafts):
            for token in draft:
                candidates.append((token.probability, index))
        candidates.sort(reverse=True)
        del candidates[self._max_rows - len(decodes) :]

        expected_tokens = float(len(decodes))
        work = self._costs.work_of(decodes)
        max_work = work + spare_work(self._costs, self._max_pause, decodes)
        best_rate = _MIN_SPEEDUP * expected_tokens / self._costs.seconds_for(work)
        best_count = 0
        for count, (probability, index) in enumerate(candidates, 1):
            expected_tokens += probability
            work += self._row_cost(decodes[index])
            if work > max_work:
                break
            rate = expected_tokens / self._costs.seconds_for(work)
            if rate > best_rate:
                best_rate = rate
                best_count = count

        lengths = [0] * len(decodes)
        for _, index in candidates[:best_count]:
            lengths[index] += 1
        return lengths

    def draft_model_passes(
        self, decodes: list[ScheduledChunk], acceptance_rates: dict[int, float], pass_seconds: float
    ) -> int:
        """Return how many tokens the draft model should propose, at one forward pass for each.

        `acceptance_rates` has an entry for the index of each decode that would use the model.
        """
        if not acceptance_rates:
            return 0
        expected_tokens = float(len(decodes))
        work = self._costs.work_of(decodes)
        work_per_pass = sum(self._row_cost(decodes[index]) for index in acceptance_rates)
        max_passes = (self._max_rows - len(decodes)) // len(acceptance_rates)

        best_rate = _MIN_SPEEDUP * expected_tokens / self._costs.seconds_for(work)
        best_passes = 0
        for passes in range(1, min(max_passes, _MAX_DRAFT_MODEL_PASSES) + 1):
            expected_tokens += sum(rate**passes for rate in acceptance_rates.values())
            verify_seconds = self._costs.seconds_for(work + passes * work_per_pass)
            rate = expected_tokens / (verify_seconds + passes * pass_seconds)
            if rate > best_rate:
                best_rate = rate
                best_passes = passes
        return best_passes

    def _row_cost(self, decode: ScheduledChunk) -> float:
        return self._traits.token_cost(decode.start) + self._traits.lm_head_cost
