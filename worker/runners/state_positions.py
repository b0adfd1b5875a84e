"""A forward updates recurrent state in place, so a chunk cannot simply be run again.

The fused runner therefore notes the position that each state slot has reached. If a chunk starts at
any other position, as it does after a failed forward, the state is first rebuilt from the
sequence's tokens. That is slow but rare, and it never continues from a wrong state.
"""

from collections.abc import Iterator
from dataclasses import replace

from worker.engine.batch import Chunk, ForwardBatch

_REBUILD_STEP_TOKENS = 128


class StatePositions:
    """This class knows how many tokens of its sequence each state slot has taken in."""

    def __init__(self) -> None:
        self._position_by_slot: dict[int, int] = {}

    def rebuilding_batches(self, chunk: Chunk) -> Iterator[ForwardBatch]:
        """Yield the batches that bring a chunk's slot to its start. Usually there are none."""
        if self._position_by_slot.get(chunk.state_slot) == chunk.start:
            return
        self.invalidate(chunk)
        for start in range(0, chunk.start, _REBUILD_STEP_TOKENS):
            end = min(start + _REBUILD_STEP_TOKENS, chunk.start)
            token_ids = tuple(chunk.sequence.tokens[start:end])
            prefill = replace(
                chunk, start=start, token_ids=token_ids, num_logits=0, is_decode=False
            )
            yield ForwardBatch((prefill,))

    def invalidate(self, chunk: Chunk) -> None:
        """Note that a chunk's state is about to change, and is unknown until `set` is called."""
        self._position_by_slot.pop(chunk.state_slot, None)

    def set(self, chunk: Chunk, position: int) -> None:
        self._position_by_slot[chunk.state_slot] = position

    def copy(self, source: int, target: int) -> None:
        self._position_by_slot.pop(target, None)
        if source in self._position_by_slot:
            self._position_by_slot[target] = self._position_by_slot[source]
