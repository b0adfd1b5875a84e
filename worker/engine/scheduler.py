"""The scheduler does continuous batching: it picks each step's sequences and prefill chunks."""

from collections import Counter
from collections.abc import Callable
from math import inf

from worker.engine.runner import RunnerTraits
from worker.engine.scheduled_chunk import ScheduledChunk
from worker.engine.waiting_queue import WaitingQueue
from worker.kv_cache.manager import KVCacheManager
from worker.sequence import Sequence

# Given a step's decodes, this returns how much prefill may join them, in the cost model's units.
PrefillBudget = Callable[[list[ScheduledChunk]], float]

_MIN_CHUNK_TOKENS = 4  # A prefill advances by this much, however slow its tokens are.
_OLDEST_PROMPT_SHARE = 0.25  # This share of a step's prefill is kept for the oldest prompt.
_ROUNDING_SLACK = 1e-6


class Scheduler:
    """The scheduler holds the waiting and the running sequences, and plans each step.

    Sequences are served in order of arrival, except that requests share the batch fairly.

    A sequence is admitted when its whole prompt fits in the KV cache. When the running sequences
    outgrow the cache, the newest are preempted: they go back to the queue and are recomputed later.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        traits: RunnerTraits,
        max_batch_size: int,
        max_step_tokens: int,
        on_preempt: Callable[[Sequence], None] = lambda _: None,
    ) -> None:
        self.cache = cache
        self.max_batch_size = max_batch_size
        self.max_step_tokens = max_step_tokens
        self.running: list[Sequence] = []
        self.waiting = WaitingQueue()
        self._traits = traits
        self._on_preempt = on_preempt
        # These sequences have been admitted, but no chunk of theirs has been scheduled yet.
        self._unstarted: set[Sequence] = set()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, has_failed: bool = False) -> None:
        """Take a sequence out. What it computed stays in the prefix cache, unless it failed."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.cache.free(sequence, has_run=sequence not in self._unstarted and not has_failed)
        self._unstarted.discard(sequence)

    def schedule(self, prefill_budget: PrefillBudget = lambda _: inf) -> list[ScheduledChunk]:
        """Return the next step: every decode, followed by as much prefill as the budget allows."""
        self._allocate_running()
        self._admit_waiting()

        decodes = []
        prefilling = []
        for sequence in self._ready_sequences():
            if sequence.num_uncomputed == 1:
                start = sequence.num_computed
                decodes.append(ScheduledChunk(sequence, start, start + 1))
            else:
                prefilling.append(sequence)

        # The budget protects live streams from pauses, so it applies only if there are any.
        budget = prefill_budget(decodes) if decodes and prefilling else inf
        chunks = decodes + self._schedule_prefills(prefilling, budget)
        for chunk in chunks:
            self._mark_started(chunk.sequence)
        return chunks

    def add_draft(self, decode: ScheduledChunk, draft: list[int]) -> ScheduledChunk:
        """Return the decode with as much of the draft as the cache has room for."""
        length = self.cache.allocate_draft(decode.sequence, len(draft))
        end = decode.end + length
        return ScheduledChunk(decode.sequence, decode.start, end, tuple(draft[:length]))

    def _allocate_running(self) -> None:
        """Give each running sequence room for its next step, preempting the newest if need be."""
        for sequence in list(self.running):
            self.cache.free_draft(sequence)
            if self.cache.is_stale(sequence):
                self._preempt(sequence)
        while self.running and not self._running_fit():
            self._preempt(self.running[-1])
        for sequence in self.running:
            self.cache.allocate(sequence)

    def _running_fit(self) -> bool:
        return len(self.running) <= self.max_batch_size and self.cache.can_allocate(self.running)

    def _admit_waiting(self) -> None:
        while self.waiting:
            running_counts = Counter(sequence.request_id for sequence in self.running)
            sequence = self.waiting.peek(running_counts)
            if self._try_admit(sequence):
                continue
            if not self._admit_by_preempting(sequence, running_counts):
                return

    def _try_admit(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.max_batch_size:
            return False
        if not self.cache.admit(sequence, self.running):
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._unstarted.add(sequence)
        return True

    def _admit_by_preempting(self, sequence: Sequence, running_counts: Counter[int]) -> bool:
        """Make room for a sequence at the cost of the request that has the most running.

        Batch slots are shared fairly. If one request runs at least two more sequences than a
        waiting request, it gives up sequences until the waiting one fits. Nothing is preempted if
        all of its surplus would not be enough.
        """
        if not running_counts:
            return False
        [(largest_request, _)] = running_counts.most_common(1)
        of_largest = [other for other in self.running if other.request_id == largest_request]
        num_kept = running_counts[sequence.request_id] + 1
        surplus = of_largest[num_kept:]
        if not surplus:
            return False
        remaining = [other for other in self.running if other not in surplus]
        if not self.cache.would_fit([sequence, *remaining]):
            return False
        for victim in reversed(surplus):
            self._preempt(victim)
            self.waiting.move_request_to_end(largest_request)
            if self._try_admit(sequence):
                return True
        return False

    def _ready_sequences(self) -> list[Sequence]:
        """Return the running sequences, except those that wait for another's prefill.

        Sequences that share a prompt compute it once. The first one leads, and the others take its
        pages from the prefix cache as they are filled.
        """
        if not self._unstarted:
            return self.running
        prefilling = []
        for sequence in self.running:
            prompt_length = sequence.info.prompt_length or 0
            if sequence not in self._unstarted and sequence.num_computed < prompt_length:
                prefilling.append(sequence)

        ready = []
        for sequence in self.running:
            if sequence in self._unstarted:
                self.cache.reuse_prefix(sequence)
                leader = self.cache.find_leader(sequence, prefilling)
                if leader is not None:
                    leader.is_awaited = True
                    continue
                prefilling.append(sequence)
            ready.append(sequence)
        return ready

    def _schedule_prefills(self, prefilling: list[Sequence], budget: float) -> list[ScheduledChunk]:
        """Cut chunks from the prompts, shortest first. The oldest cannot starve: it has a share."""
        chunks = []
        # This fraction of the step is unspent. The oldest prompt's is added in its turn.
        share_left = 1 - _OLDEST_PROMPT_SHARE
        for sequence in sorted(prefilling, key=lambda sequence: sequence.num_uncomputed):
            is_oldest = sequence is prefilling[0]
            if is_oldest:
                share_left = max(share_left, 0) + _OLDEST_PROMPT_SHARE
            tokens_per_step = self._tokens_per_step(sequence, budget)
            room = int(share_left * tokens_per_step + _ROUNDING_SLACK)

            size = self.cache.max_chunk_size(sequence)
            half_a_step = self.max_step_tokens // 2 + 1
            smallest_useful = min(size, _MIN_CHUNK_TOKENS, half_a_step)
            if room < smallest_useful and not is_oldest:
                continue
            if self._traits.chunked_prefill and self.cache.allows_chunked_prefill(sequence):
                size = min(size, max(1, room))
            start = sequence.num_computed
            size = sequence.info.chunk_end_near(start, start + size) - start
            share_left -= size / tokens_per_step
            chunks.append(ScheduledChunk(sequence, start, start + size))
        return chunks

    def _tokens_per_step(self, sequence: Sequence, budget: float) -> float:
        """Return how many of this prompt's tokens would use up a whole step's budget."""
        affordable = budget / self._traits.token_cost(sequence.num_computed)
        return min(self.max_step_tokens, max(_MIN_CHUNK_TOKENS, affordable))

    def _mark_started(self, sequence: Sequence) -> None:
        self._unstarted.discard(sequence)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.prepend(sequence)
        self._on_preempt(sequence)
