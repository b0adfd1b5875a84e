"""Finding a sequence's start in the cache, and offering it to others."""

from collections.abc import Callable

from worker.engine.batch import Runner, RunnerTraits
from worker.engine.sequence import Sequence
from worker.kv_cache.page_pool import PAGE_SIZE, PagePool, page_key


class Sharing:
    """Full pages are shared. A part of a page is copied, since each owner goes on in its own way.

    A part is offered only where a prompt or a sequence ended, and is found only whole. Otherwise
    `cached_tokens` would let one client spell out another's prompt, a token at a time.
    """

    def __init__(self, pool: PagePool, traits: RunnerTraits, runner: Callable[[], Runner]) -> None:
        self._pool, self._traits, self._runner = pool, traits, runner

    def full_pages(self, sequence: Sequence, first: int = 0) -> list[int]:
        pages: list[int] = []
        for index in range(first, _limit(sequence) // PAGE_SIZE if self._traits.paged else 0):
            if (page := self._pool.find(_key(sequence, index))) is None:
                break
            pages.append(page)
        return pages

    def catch_up(self, sequence: Sequence) -> None:
        """Take whatever has been computed of a running sequence that has yet to start itself."""
        if not self._traits.paged:
            sequence.computed = self._runner().reusable(sequence, _limit(sequence))
            return
        index = sequence.published
        for page in self.full_pages(sequence, index):
            self._pool.share(page)
            self._pool.release([sequence.pages[index]])
            sequence.pages[index], index = page, index + 1
        sequence.published, start = index, index * PAGE_SIZE
        sequence.computed = max(sequence.computed, start)
        for end in range(min(start + PAGE_SIZE, len(sequence.tokens)), sequence.computed, -1):
            source, usable = self._pool.find(_key_up_to(sequence, end)), min(end, _limit(sequence))
            if source is not None and usable > sequence.computed:
                self._runner().copy_page(source, sequence.pages[index])
                sequence.computed = usable
                return

    def publish(self, sequence: Sequence, with_part: bool) -> None:
        if not self._traits.paged:
            return
        full, part = divmod(sequence.computed, PAGE_SIZE)
        for index in range(sequence.published, full):
            self._pool.publish(sequence.pages[index], _key(sequence, index))
        sequence.published = full
        if part and with_part:
            self._pool.publish(sequence.pages[full], _key_up_to(sequence, sequence.computed))

    def leader(self, sequence: Sequence, others: list[Sequence]) -> Sequence | None:
        """One that is about to compute what this one needs next."""
        length = len(sequence.tokens)
        if self._traits.paged:
            end = min(length, (sequence.computed // PAGE_SIZE + 1) * PAGE_SIZE)
        else:  # it has to wait for the other's whole prompt, so much must be gained
            end = length // 2 + 1 if self._traits.reuses and length >= 2 * PAGE_SIZE else 0
        if min(end, _limit(sequence)) <= sequence.computed:
            return None
        key, is_part = _key_up_to(sequence, end), self._traits.paged and end % PAGE_SIZE
        for other in others:
            will_offer = len(other.tokens) == end if is_part else len(other.tokens) >= end
            ends_alike = other.tokens[end - 1 : end] == sequence.tokens[end - 1 : end]  # quick
            if will_offer and ends_alike and _key_up_to(other, end) == key:
                return other
        return None


def _limit(sequence: Sequence) -> int:
    """Logits are not cached, so positions whose logits are wanted must be computed."""
    return len(sequence.tokens) - 1 if sequence.scored is None else sequence.scored


def _key(sequence: Sequence, index: int) -> bytes:
    keys = sequence.keys
    while len(keys) <= index:
        keys.append(_key_up_to(sequence, (len(keys) + 1) * PAGE_SIZE))
    return keys[index]


def _key_up_to(sequence: Sequence, end: int) -> bytes:
    index = (end - 1) // PAGE_SIZE
    previous = _key(sequence, index - 1) if index else sequence.salt + sequence.long.to_bytes(4)
    return page_key(previous, sequence.tokens[index * PAGE_SIZE : end])
