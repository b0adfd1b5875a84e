"""Which sequences run in the next step, and for how many tokens."""

from collections import Counter, OrderedDict
from collections.abc import Callable

from worker.engine.pages import PAGE_TOKENS, PagePool, page_key, pages_for
from worker.engine.sequence import Sequence
from worker.engine.step import Chunk, Traits

# A token this deep into its sequence costs about twice a first one, because of attention.
_DOUBLE_COST_DEPTH = 1024


class Scheduler:
    """First come, first served, except that no request keeps the batch from the others.

    A sequence is admitted when its whole prompt fits. When running sequences outgrow the cache,
    the newest go back to the queue, to be recomputed later.
    """

    def __init__(
        self,
        pool: PagePool,
        traits: Traits,
        max_batch: int,
        step_tokens: int,
        on_preempt: Callable[[Sequence], None] = lambda _: None,
        reusable: Callable[[Sequence, int], int] = lambda *_: 0,
    ) -> None:
        self.pool = pool
        self.max_batch = max_batch
        self.step_tokens = step_tokens
        self.running: list[Sequence] = []
        self.waiting_count = 0
        self._traits = traits
        self._on_preempt = on_preempt
        self._reusable = reusable
        self._waiting: OrderedDict[int, OrderedDict[Sequence, None]] = OrderedDict()

    def add(self, sequence: Sequence) -> None:
        self._waiting.setdefault(sequence.request, OrderedDict())[sequence] = None
        self.waiting_count += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._waiting.get(sequence.request, ()):
            self._dequeue(sequence)
        else:
            self.running.remove(sequence)
            self.pool.release(sequence.pages)
            sequence.pages, sequence.computed, sequence.published = [], 0, 0

    def schedule(self) -> list[Chunk]:
        self._grow()
        self._admit()
        decodes = [
            Chunk(s, s.computed, len(s.tokens))
            for s in self.running
            if len(s.tokens) - s.computed == 1
        ]
        return decodes + self._prefills(len(decodes))

    def record(self, sequence: Sequence, end: int) -> None:
        """Note that the cache holds a sequence's tokens up to `end`."""
        sequence.computed = end
        if self._traits.paged:
            for index in range(sequence.published, end // PAGE_TOKENS):
                self.pool.publish(sequence.pages[index], self._key(sequence, index))
                sequence.published = index + 1

    def _grow(self) -> None:
        """Give each running sequence room for its next token."""
        for sequence in self.running[:]:
            if self._traits.paged and sequence.long != self._frequencies(sequence):
                self._preempt(sequence)  # every cached key is now rotated wrongly
        while self.running and (len(self.running) > self.max_batch or not self._fits()):
            self._preempt(self.running[-1])
        for sequence in self.running:
            self._allocate(sequence)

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
        # Logits are not cached, so positions whose logits are wanted must be computed.
        limit = len(sequence.tokens) - 1 if sequence.scored is None else sequence.scored
        sequence.pages = self._cached_prefix(sequence, limit)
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
        sequence.computed = len(sequence.pages) * PAGE_TOKENS or self._reusable(sequence, limit)
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self._allocate(sequence)
        return True

    def _cached_prefix(self, sequence: Sequence, limit: int) -> list[int]:
        pages: list[int] = []
        while self._traits.paged and len(pages) < limit // PAGE_TOKENS:
            page = self.pool.find(self._key(sequence, len(pages)))
            if page is None:
                break
            pages.append(page)
        return pages

    def _fits(self, extra_pages: int = 0) -> bool:
        needs = [pages_for(len(sequence.tokens)) for sequence in self.running]
        if not self._traits.paged:  # rows are padded to the longest
            return max(needs) * len(needs) <= self.pool.size
        held = sum(len(sequence.pages) for sequence in self.running)
        return sum(needs) - held + extra_pages <= self.pool.available

    def _allocate(self, sequence: Sequence) -> None:
        while len(sequence.pages) * PAGE_TOKENS < len(sequence.tokens):
            sequence.pages.append(self.pool.allocate())

    def _prefills(self, decodes: int) -> list[Chunk]:
        """Shortest first, with a share kept for the oldest so that it cannot starve."""
        pending = [s for s in self.running if len(s.tokens) - s.computed > 1]
        if not pending:
            return []
        # Streams that are live wait for the whole step, so it is kept shorter for them.
        budget = max(1.0, self.step_tokens / 2 - decodes) if decodes else float(self.step_tokens)
        oldest, reserve = pending[0], max(1.0, budget / 4)
        budget -= reserve
        chunks = []
        for sequence in sorted(pending, key=lambda s: len(s.tokens) - s.computed):
            if sequence is oldest:
                budget = max(budget, 0) + reserve
            if budget < 1:
                continue
            size = len(sequence.tokens) - sequence.computed
            cost = 1 + sequence.computed / _DOUBLE_COST_DEPTH if decodes else 1
            if self._traits.chunked and (self._traits.paged or not sequence.long):
                size = min(size, max(1, int(budget / cost)))
            budget -= size * cost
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

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys = sequence.keys
        while len(keys) <= index:
            start = len(keys) * PAGE_TOKENS
            previous = keys[-1] if keys else sequence.salt + sequence.long.to_bytes(4)
            keys.append(page_key(previous, sequence.tokens[start : start + PAGE_TOKENS]))
        return keys[index]
