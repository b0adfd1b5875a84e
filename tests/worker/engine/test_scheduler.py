from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.engine.batch import RunnerTraits
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import Sequence
from worker.kv_cache.page_pool import PAGE_SIZE, PagePool

PAGED = RunnerTraits(paged=True, chunked=True)
ADD = st.tuples(st.just("add"), st.integers(0, 2), st.integers(1, 70), st.integers(1, 40))
ACTIONS = st.lists(
    st.one_of(ADD, st.tuples(st.just("cancel"), st.integers(0, 9)), st.just(("step",)))
)


def new_scheduler(pool, traits, max_batch, step_tokens, copy_page=lambda *_: None):
    holder = SimpleNamespace(reusable=lambda *_: 0, copy_page=copy_page)
    return Scheduler(pool, traits, max_batch, step_tokens, lambda: holder)


def prompt(tokens, request=0):
    return Sequence(tokens, request, prompt_length=len(tokens))


def step(scheduler, *allowance):
    chunks = scheduler.schedule(*allowance)
    for chunk in chunks:
        chunk.sequence.tokens += chunk.sequence.tokens[:1] * chunk.rows
        scheduler.record(chunk.sequence, chunk.end)
    return chunks


@settings(max_examples=200)
@given(
    ACTIONS,
    st.sampled_from([PAGED, RunnerTraits(True, True, 40), RunnerTraits()]),
    st.integers(7, 16),
    st.randoms(use_true_random=False),
)
def test_pages_are_conserved_and_hold_the_right_tokens(actions, traits, size, dice):
    """Each slot notes the prefix that was computed into it, as a real cache's keys would."""
    pool, live, slots = PagePool(size), {}, {}

    def copy_page(source, target):
        assert pool.holders(target) == 1
        slots.update({(target, at): slots.get((source, at)) for at in range(PAGE_SIZE)})

    scheduler = new_scheduler(pool, traits, 4, 24, copy_page)

    def advance():
        for chunk in scheduler.schedule():
            s = chunk.sequence
            if chunk.decodes and traits.paged:
                draft = [dice.choice([0, 9])] * min(
                    dice.choice([0, 3, 20]), live[s] - chunk.end - 1
                )
                chunk = scheduler.with_draft(chunk, draft)
            tokens = s.tokens[: chunk.start] + chunk.tokens
            for at in range(chunk.end):
                slot = (s.pages[at // PAGE_SIZE], at % PAGE_SIZE)
                if at >= chunk.start:
                    assert pool.holders(slot[0]) == 1
                    slots[slot] = (tokens[: at + 1], s.long)
                assert slots[slot] == (tokens[: at + 1], s.long)
            wrong = len(chunk.draft) * (9 in chunk.draft)  # every sequence goes on with zeros
            s.tokens += [0] * (chunk.rows - wrong)
            scheduler.record(s, chunk.end - wrong)
            if len(s.tokens) == live[s]:
                scheduler.remove(s)
                del live[s]

    for kind, *arguments in actions:
        if kind == "add":
            token, length, new = arguments
            sequence = prompt([token] * (length // 8) + [0] * (length - length // 8), new % 3)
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
    scheduler = new_scheduler(PagePool(1000), PAGED, max_batch=4, step_tokens=512)
    stream, long, short = Sequence([1]), Sequence([2] * 4000), Sequence([3] * 20)
    for sequence in (stream, long, short):
        scheduler.add(sequence)
    steps = 0
    while len(long.tokens) == 4000:
        assert sum(chunk.size for chunk in step(scheduler, lambda _: 255)) <= 256
        steps += 1
    assert (len(stream.tokens), len(short.tokens)) == (1 + steps, 20 + steps)


def test_a_big_request_makes_room_for_others():
    scheduler = new_scheduler(PagePool(1000), PAGED, max_batch=4, step_tokens=512)
    for token in range(100, 200):
        scheduler.add(Sequence([token], request=1))
    step(scheduler)
    scheduler.add(Sequence([2], request=2))
    assert Counter(chunk.sequence.request for chunk in step(scheduler)) == {1: 3, 2: 1}


def test_nothing_is_preempted_for_a_prompt_that_still_would_not_fit():
    scheduler = new_scheduler(PagePool(256), PAGED, max_batch=32, step_tokens=4096)
    for token in range(16):
        scheduler.add(Sequence([token] * 100, request=1))
    step(scheduler)
    scheduler.add(Sequence([99] * 4050, request=2))
    assert len(step(scheduler)) == 16


def test_many_decodes_do_not_starve_a_prefill():
    scheduler = new_scheduler(PagePool(1000), PAGED, max_batch=256, step_tokens=512)
    for token in range(255):
        scheduler.add(prompt([token]))
    step(scheduler)
    scheduler.add(prompt([999] * 600))
    assert step(scheduler)[-1].size == 512
    assert step(scheduler, lambda _: 0)[-1].size == 4


@pytest.mark.parametrize(("shared", "own"), [(100, 0), (96, 0), (5, 0), (100, 30)])
def test_what_sequences_share_is_computed_once(shared, own):
    scheduler = new_scheduler(PagePool(1000), PAGED, max_batch=8, step_tokens=64)
    sequences = [prompt([1] * shared + [2 + n] * own) for n in range(8)]
    for sequence in sequences:
        scheduler.add(sequence)
    computed = 0
    while any(len(s.tokens) == shared + own for s in sequences):
        computed += sum(chunk.size for chunk in step(scheduler) if chunk.start < shared + own)
    reused = shared // PAGE_SIZE * PAGE_SIZE if own else shared - 1
    assert [s.reused for s in sequences] == [0, *[reused] * 7]
    assert computed == 8 * (shared + own) - 7 * reused


def test_followers_go_on_when_their_leader_leaves():
    scheduler = new_scheduler(PagePool(100), PAGED, max_batch=8, step_tokens=40)
    leader, follower = prompt([1] * 100), prompt([1] * 100)
    scheduler.add(leader)
    scheduler.add(follower)
    assert [chunk.sequence for chunk in step(scheduler)] == [leader]
    scheduler.remove(leader)
    assert [(chunk.start, chunk.end) for chunk in step(scheduler)] == [(40, 80)]


def test_part_of_a_page_is_found_only_whole():
    """Or the count of cached tokens would spell out another client's prompt."""
    scheduler = new_scheduler(PagePool(100), PAGED, max_batch=8, step_tokens=64)
    secret = list(range(24))
    for tokens, reused in ((secret, 0), ([*secret[:23], 99, 99], 16), ([*secret, 99, 99], 24)):
        scheduler.add(sequence := prompt(list(tokens)))
        step(scheduler)
        assert sequence.reused == reused
