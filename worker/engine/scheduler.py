"""Which sequences run in the next step, and for how many tokens."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from math import inf

from worker.engine.batch import Chunk, Runner, RunnerTraits
from worker.engine.sequence import Sequence
from worker.kv_cache.manager import Sharing
from worker.kv_cache.page_pool import PAGE_SIZE, PagePool, pages_for

_LEAST_CHUNK = 4  # tokens, however slow they are


class Scheduler:
    """First come, first served, except that no request keeps the batch from the others.

    A sequence is admitted when its whole prompt fits. When running sequences outgrow the cache,
    the newest go back to the queue, to be recomputed later.
    """

    def __init__(
        self,
        pool: PagePool,
        traits: RunnerTraits,
        max_batch: int,
        step_tokens: int,
        runner: Callable[[], Runner],
        on_preempt: Callable[[Sequence], None] = lambda _: None,
    ) -> None:
        self.pool = pool
        self.max_batch = max_batch
        self.step_tokens = step_tokens
        self.running: list[Sequence] = []
        self.waiting_count = 0
        self._traits = traits
        self._on_preempt = on_preempt
        self._sharing = Sharing(pool, traits, runner)
        self._unstarted: set[Sequence] = set()  # running, but nothing of theirs has been scheduled
        self._waiting: OrderedDict[int, OrderedDict[Sequence, None]] = OrderedDict()

    def add(self, sequence: Sequence) -> None:
        self._waiting.setdefault(sequence.request, OrderedDict())[sequence] = None
        self.waiting_count += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._waiting.get(sequence.request, ()):
            self._dequeue(sequence)
        else:
            self.running.remove(sequence)
            self._sharing.publish(sequence, with_part=sequence not in self._unstarted)
            self._unstarted.discard(sequence)
            self.pool.release(sequence.pages)
            sequence.pages, sequence.computed, sequence.published = [], 0, 0

    def schedule(self, allowance: Callable[[list[Chunk]], float] = lambda _: inf) -> list[Chunk]:
        """`allowance` says how much work on prompts may join a step's decodes."""
        self._grow()
        self._admit()
        ready = self._ready()
        decodes = [
            Chunk(s, s.computed, len(s.tokens)) for s in ready if len(s.tokens) - s.computed == 1
        ]
        pending = [s for s in ready if len(s.tokens) - s.computed > 1]
        work = allowance(decodes) if decodes and pending else inf
        chunks = decodes + self._prefills(pending, work)
        for sequence in self._unstarted.intersection(chunk.sequence for chunk in chunks):
            self._unstarted.remove(sequence)
            sequence.reused = sequence.computed if sequence.reused is None else sequence.reused
        return chunks

    def with_draft(self, decode: Chunk, draft: list[int]) -> Chunk:
        """As much of it as has room. Nothing is preempted for a guess."""
        sequence, limit = decode.sequence, self._traits.original_context or inf
        room = (len(sequence.pages) + self.pool.available) * PAGE_SIZE
        if decode.end <= limit:  # past it, the tokens before would be encoded differently
            room = int(min(room, limit))
        draft = draft[: room - decode.end]
        self._allocate(sequence, decode.end + len(draft))
        return Chunk(sequence, decode.start, decode.end + len(draft), tuple(draft))

    def record(self, sequence: Sequence, end: int) -> None:
        """Note that the cache holds a sequence's tokens up to `end`."""
        sequence.computed = end
        self._sharing.publish(sequence, with_part=end == sequence.prompt_length)

    def _grow(self) -> None:
        """Give each running sequence room for its next token."""
        for sequence in self.running[:]:
            needed = pages_for(len(sequence.tokens))
            self.pool.release(sequence.pages[needed:])  # a wrong draft's
            del sequence.pages[needed:]
            if self._traits.paged and sequence.long != self._frequencies(sequence):
                self._preempt(sequence)  # every cached key is now rotated wrongly
        while self.running and (len(self.running) > self.max_batch or not self._fits()):
            self._preempt(self.running[-1])
        for sequence in self.running:
            self._allocate(sequence, len(sequence.tokens))

    def _admit(self) -> None:
        while self._waiting:
            shares = Counter(sequence.request for sequence in self.running)
            sequence = self._next_in_turn(shares)
            victims: list[Sequence] | None = None
            while len(self.running) >= self.max_batch or not self._start(sequence):
                victims = self._in_the_way(sequence, shares) if victims is None else victims
                if not victims:
                    return
                self._preempt(victims[-1])
                self._waiting.move_to_end(victims.pop().request)

    def _in_the_way(self, sequence: Sequence, shares: Counter[int]) -> list[Sequence]:
        """What the largest request could give up for this one; nothing, if that would not do."""
        largest = max(shares, key=shares.__getitem__, default=sequence.request)
        surplus = [s for s in self.running if s.request == largest][shares[sequence.request] + 1 :]
        staying = [sequence, *(s for s in self.running if s not in surplus)]
        needs = [pages_for(len(s.tokens)) for s in staying]
        total = sum(needs) if self._traits.paged else max(needs) * len(needs)
        return surplus if total <= self.pool.size else []

    def _next_in_turn(self, shares: Counter[int]) -> Sequence:
        """The first in line of the oldest request among those with the fewest running."""
        chosen = next(iter(self._waiting))
        for request in self._waiting:
            if shares[request] < shares[chosen]:
                chosen = request
            if shares[chosen] == 0:
                break
        return next(iter(self._waiting[chosen]))

    def _start(self, sequence: Sequence) -> bool:
        if sequence.long != self._frequencies(sequence):
            sequence.long, sequence.keys = self._frequencies(sequence), []
        sequence.pages = self._sharing.full_pages(sequence)
        revived = sum(self.pool.holders(page) == 0 for page in sequence.pages)
        self.running.append(sequence)
        if not self._fits(revived):
            self.running.pop()
            sequence.pages = []
            return False
        self._dequeue(sequence)
        for page in sequence.pages:
            self.pool.share(page)
        sequence.published = len(sequence.pages)
        sequence.computed = len(sequence.pages) * PAGE_SIZE
        self._allocate(sequence, len(sequence.tokens))
        self._unstarted.add(sequence)
        return True

    def _ready(self) -> list[Sequence]:
        """All that run, but those that wait for another to compute the prompt that they share."""
        if not self._unstarted:
            return self.running
        ready = [s for s in self.running if s not in self._unstarted]
        leaders = [s for s in ready if s.computed < (s.prompt_length or 0)]
        for sequence in filter(self._unstarted.__contains__, self.running):
            self._sharing.catch_up(sequence)
            if leader := self._sharing.leader(sequence, leaders):
                leader.awaited = True
            else:
                leaders.append(sequence)
        return list(filter({*ready, *leaders}.__contains__, self.running))

    def _fits(self, extra_pages: int = 0) -> bool:
        needs = [pages_for(len(sequence.tokens)) for sequence in self.running]
        if not self._traits.paged:  # rows are padded to the longest
            return max(needs) * len(needs) <= self.pool.size
        held = sum(len(sequence.pages) for sequence in self.running)
        return sum(needs) - held + extra_pages <= self.pool.available

    def _allocate(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) * PAGE_SIZE < tokens:
            sequence.pages.append(self.pool.allocate())

    def _prefills(self, pending: list[Sequence], work: float) -> list[Chunk]:
        """Shortest first, with a share kept for the oldest so that it cannot starve."""
        chunks, left = [], 0.75  # of the step
        for sequence in sorted(pending, key=lambda s: len(s.tokens) - s.computed):
            oldest, size = sequence is pending[0], len(sequence.tokens) - sequence.computed
            left = max(left, 0) + 0.25 if oldest else left
            whole = min(
                self.step_tokens, max(_LEAST_CHUNK, work / self._traits.cost_at(sequence.computed))
            )
            room = int(left * whole + 1e-6)
            if not oldest and room < min(size, _LEAST_CHUNK, self.step_tokens // 2 + 1):
                continue
            if self._traits.chunked and (self._traits.paged or not sequence.long):
                size = min(size, max(1, room))
            left -= size / whole
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + size))
        return chunks

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self._waiting[sequence.request].move_to_end(sequence, last=False)
        self._waiting.move_to_end(sequence.request, last=False)
        self._on_preempt(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        line = self._waiting[sequence.request]
        del line[sequence]
        if not line:
            del self._waiting[sequence.request]
        self.waiting_count -= 1

    def _frequencies(self, sequence: Sequence) -> int:
        limit, length = self._traits.original_context, len(sequence.tokens)
        if limit is not None and self._traits.keeps_old_keys:
            length = sequence.prompt_length or length
            return length * (length > limit)
        return int(limit is not None and length > limit)
