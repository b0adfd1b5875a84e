"""The engine knows a model only through the `Runner` protocol."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from worker.engine.batch import ForwardBatch, ForwardOutput
from worker.kv_cache.spec import KVCacheLayout
from worker.rope_regime import RopeRegimes
from worker.sequence import SequenceInfo


@dataclass(frozen=True)
class RunnerTraits:
    """These are the facts about a runner that scheduling depends on."""

    # A paged KV cache has a layout. None means that the runner holds the model's own cache.
    cache_layout: KVCacheLayout | None = None
    rope: RopeRegimes = field(default_factory=RopeRegimes)
    chunked_prefill: bool = False
    verifies_drafts: bool = False
    has_own_prefix_cache: bool = False
    num_state_slots: int = 0  # Only a paged cache beside recurrent layers has any.

    # The next two are rough proportions for the cost model, in which a token at position 0 costs 1.
    # At this position, attention makes a token cost twice as much as the first.
    double_cost_position: float = 1024
    lm_head_cost: float = 0.0  # This is the cost of one row of logits.

    def token_cost(self, position: int) -> float:
        return 1 + position / self.double_cost_position


class Runner(Protocol):
    """A runner computes forwards and holds the KV cache's tensors."""

    name: str
    traits: RunnerTraits

    def run(self, batch: ForwardBatch) -> ForwardOutput:
        """Compute a batch. After an exception, any of its chunks may be run again."""

    def commit_drafts(self, num_valid: Mapping[SequenceInfo, int]) -> None:
        """Learn how many tokens each sequence that had a draft in the last batch now has cached."""

    def lookup_prefix(self, sequence: SequenceInfo, limit: int) -> int:
        """Return how many of the first `limit` tokens the runner's own prefix cache holds."""

    def copy_page(self, source: int, target: int) -> None:
        """Copy one page of a paged KV cache to another."""

    def copy_state(self, source: int, target: int) -> None:
        """Copy one state slot to another."""

    def forget(self, sequence: SequenceInfo) -> None:
        """Drop what the runner holds for a sequence that has finished or was preempted."""
