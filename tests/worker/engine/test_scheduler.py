from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from worker.engine.pages import PAGE_TOKENS, PagePool
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import Sequence
from worker.engine.step import Traits

PAGED = Traits(paged=True, chunked=True)
ADD = st.tuples(st.just("add"), st.integers(0, 2), st.integers(1, 70), st.integers(1, 40))
ACTIONS = st.lists(
    st.one_of(ADD, st.tuples(st.just("cancel"), st.integers(0, 9)), st.just(("step",)))
)


def step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        scheduler.record(chunk.sequence, chunk.end)
        if chunk.rows:
            chunk.sequence.tokens.append(chunk.sequence.tokens[0])
    return chunks


@settings(max_examples=150)
@given(ACTIONS, st.sampled_from([PAGED, Traits(True, True, 40), Traits()]), st.integers(7, 16))
def test_pages_are_conserved_and_hold_the_right_tokens(actions, traits, size):
    """Each slot notes the prefix that was computed into it, as a real cache's keys would."""
    pool, live, slots = PagePool(size), {}, {}
    scheduler = Scheduler(pool, traits, max_batch=4, step_tokens=24)

    def advance():
        for chunk in step(scheduler):
            s = chunk.sequence
            for at in range(chunk.end):
                slot = (s.pages[at // PAGE_TOKENS], at % PAGE_TOKENS)
                if at >= chunk.start:
                    assert pool.holders(slot[0]) == 1
                    slots[slot] = (s.tokens[: at + 1], s.long)
                assert slots[slot] == (s.tokens[: at + 1], s.long)
            if len(s.tokens) == live[s]:
                scheduler.remove(s)
                del live[s]

    for kind, *arguments in actions:
        if kind == "add":
            token, length, new = arguments
            sequence = Sequence([token] * length, request=new % 3)
            live[sequence] = length + new
            scheduler.add(sequence)
        elif kind == "cancel" and live:
            sequence = list(live)[arguments[0] % len(live)]
            scheduler.remove(sequence)
            del live[sequence]
        advance()
        held = Counter(page for sequence in live for page in sequence.pages)
        assert all(pool.holders(page) == held[page] for page in range(size))
        assert len(held) + pool.available == size
        assert len(scheduler.running) + scheduler.waiting_count == len(live)
    for _ in range(200 * len(live)):
        advance()
    assert (live, pool.available) == ({}, size)


def test_the_least_recently_used_page_is_evicted():
    pool = PagePool(2)
    pages = {key: pool.allocate() for key in (b"a", b"b")}
    for key, page in pages.items():
        pool.publish(page, key)
        pool.release([page])
    pool.share(pages[b"a"])
    pool.release([pages[b"a"]])
    assert (pool.allocate(), pool.find(b"a"), pool.find(b"b")) == (pages[b"b"], pages[b"a"], None)


def test_a_long_prompt_neither_freezes_a_stream_nor_blocks_a_short_one():
    scheduler = Scheduler(PagePool(1000), PAGED, max_batch=4, step_tokens=512)
    stream, long, short = Sequence([1]), Sequence([2] * 4000), Sequence([3] * 20)
    for sequence in (stream, long, short):
        scheduler.add(sequence)
    steps = 0
    while len(long.tokens) == 4000:
        assert sum(chunk.size for chunk in step(scheduler)) <= 256
        steps += 1
    assert (len(stream.tokens), len(short.tokens)) == (1 + steps, 20 + steps)


def test_a_big_request_makes_room_for_others():
    scheduler = Scheduler(PagePool(1000), PAGED, max_batch=4, step_tokens=512)
    for _ in range(100):
        scheduler.add(Sequence([1], request=1))
    step(scheduler)
    scheduler.add(Sequence([2], request=2))
    assert Counter(chunk.sequence.request for chunk in step(scheduler)) == {1: 3, 2: 1}


def test_nothing_is_preempted_for_a_prompt_that_still_would_not_fit():
    scheduler = Scheduler(PagePool(256), PAGED, max_batch=32, step_tokens=4096)
    for token in range(16):
        scheduler.add(Sequence([token] * 100, request=1))
    step(scheduler)
    scheduler.add(Sequence([99] * 4050, request=2))
    assert len(step(scheduler)) == 16
