"""The prefill budget keeps live streams from pausing while other requests' prompts are computed."""

from worker.engine.cost_model import CostModel
from worker.engine.scheduled_chunk import ScheduledChunk

# A stream may always wait as long as this many of its decode steps, however slow those are.
_PAUSE_IN_DECODE_STEPS = 2.5


def spare_work(costs: CostModel, max_pause: float, decodes: list[ScheduledChunk]) -> float:
    """Return how much more work a step of these decodes can take on within --max-pause."""
    work = costs.work_of(decodes)
    pause = max(max_pause, _PAUSE_IN_DECODE_STEPS * costs.seconds_for(work))
    return costs.work_within(pause) - work
