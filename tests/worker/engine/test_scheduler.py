"""These tests drive the scheduler and the KV cache managers, with no model."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.engine.runner import RunnerTraits
from worker.engine.scheduler import Scheduler
from worker.kv_cache.hybrid import HybridCacheManager
from worker.kv_cache.padded import PaddedCacheManager
from worker.kv_cache.page_pool import PAGE_SIZE
from worker.kv_cache.paged import PagedCacheManager
from worker.kv_cache.spec import CacheGroup, KVCacheLayout
from worker.rope_regime import RopeRegimes
from worker.sequence import Sequence, SequenceInfo

STEP_TOKENS = 24
FULL = KVCacheLayout()
SLIDING = KVCacheLayout((CacheGroup(9, STEP_TOKENS),))
MIXED = KVCacheLayout((CacheGroup(20, STEP_TOKENS), CacheGroup(), CacheGroup(1, STEP_TOKENS)))
RECURRENT = KVCacheLayout(state_bytes=1)
SNAPSHOTS = 2

# An added sequence has a first token, a prompt length and a number of new tokens.
ADD = st.tuples(st.just("add"), st.integers(0, 2), st.integers(1, 120), st.integers(1, 40))
CANCEL = st.tuples(st.just("cancel"), st.integers(0, 9))
ACTIONS = st.lists(st.one_of(ADD, CANCEL, st.just(("step",))))
LONGEST = 160


def copy_nothing(source, target):
    pass


def new_scheduler(
    num_pages,
    max_batch_size,
    step_tokens,
    layout=FULL,
    boundary=None,
    copy_page=copy_nothing,
    copy_state=copy_nothing,
):
    rope = RopeRegimes(boundary)
    if layout is None:
        cache = PaddedCacheManager(num_pages, rope, lookup_prefix=None)
    elif layout.state_bytes:
        num_slots = max_batch_size + SNAPSHOTS
        cache = HybridCacheManager(num_pages, num_slots, layout, rope, copy_page, copy_state)
    else:
        cache = PagedCacheManager(num_pages, layout, rope, copy_page)
    traits = RunnerTraits(layout, rope, chunked_prefill=layout is not None)
    return Scheduler(cache, traits, max_batch_size, step_tokens)


def new_sequence(tokens, request_id=0):
    return Sequence(SequenceInfo(tokens, prompt_length=len(tokens)), request_id)


def step(scheduler, *prefill_budget):
    """Run one step, in which each sequence repeats its first token."""
    chunks = scheduler.schedule(*prefill_budget)
    for chunk in chunks:
        chunk.sequence.tokens.extend(chunk.sequence.tokens[:1] * chunk.num_logits)
        scheduler.cache.record(chunk.sequence, chunk.end)
    return chunks


class Simulation:
    """Each slot records what was computed into it, as a real cache's keys would."""

    def __init__(self, layout, boundary, num_pages, random):
        self.layout = layout
        self.random = random
        self.scheduler = new_scheduler(
            num_pages, 4, STEP_TOKENS, layout, boundary, self.copy_page, self.copy_state
        )
        self.cache = self.scheduler.cache
        self.final_lengths = {}
        self.slots = {}
        self.states = {}  # Each state slot records the tokens that it has taken in.

    def copy_state(self, source, target):
        assert self.cache.state_slots.ref_count(target) == 1
        self.states[target] = self.states[source]

    def copy_page(self, source, target):
        assert self.cache.pool.ref_count(target) == 1
        for offset in range(PAGE_SIZE):
            self.slots[target, offset] = self.slots.get((source, offset))

    def add(self, first_token, length, num_new):
        head = [first_token] * (length // 8)
        sequence = new_sequence(head + [0] * (length - len(head)), request_id=num_new % 3)
        self.final_lengths[sequence] = length + num_new
        self.scheduler.add(sequence)

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_lengths[sequence]

    def step(self):
        """Every sequence goes on with zeros, so a draft of nines is rejected."""
        for chunk in self.scheduler.schedule():
            sequence = chunk.sequence
            if chunk.is_decode and self.layout:
                room = self.final_lengths[sequence] - chunk.end - 1
                draft = [self.random.choice([0, 9])] * min(self.random.choice([0, 3, 20]), room)
                chunk = self.scheduler.add_draft(chunk, draft)
            if self.layout:
                self.compute(chunk)
            num_rejected = len(chunk.draft) if 9 in chunk.draft else 0
            sequence.tokens.extend([0] * (chunk.num_logits - num_rejected))
            if self.layout is RECURRENT:
                self.advance_state(sequence, chunk.start, chunk.end - num_rejected)
            self.cache.record(sequence, chunk.end - num_rejected)
            if len(sequence.tokens) == self.final_lengths[sequence]:
                self.remove(sequence)

    def advance_state(self, sequence, start, end):
        assert self.cache.state_slots.ref_count(sequence.state_slot) == 1
        if start > 0:
            expected = (sequence.tokens[:start], sequence.rope_regime)
            assert self.states[sequence.state_slot] == expected
        self.states[sequence.state_slot] = (sequence.tokens[:end], sequence.rope_regime)

    def compute(self, scheduled):
        """Write the chunk's slots, and check every slot that its queries can see."""
        chunk = scheduled.for_runner()
        tokens = chunk.sequence.tokens[: chunk.start] + list(chunk.token_ids)
        for index, (group, table) in enumerate(
            zip(self.layout.groups, chunk.page_tables, strict=True)
        ):
            first_visible = max(0, chunk.start - group.window + 1) if group.window else 0
            for position in range(first_visible, chunk.end):
                page = table[position // PAGE_SIZE]
                content = (index, tokens[: position + 1], scheduled.sequence.rope_regime)
                if position >= chunk.start:
                    assert self.cache.pool.ref_count(page) == 1
                    self.slots[page, position % PAGE_SIZE] = content
                assert self.slots[page, position % PAGE_SIZE] == content

    def check_books(self):
        scheduler = self.scheduler
        assert len(scheduler.running) + len(scheduler.waiting) == len(self.final_lengths)
        assert self.cache.usage <= 1
        if not self.layout:
            return
        pool = self.cache.pool
        references = Counter()
        for sequence in self.final_lengths:
            references.update(self.cache.held_pages(sequence))
        assert all(pool.ref_count(page) == references[page] for page in range(pool.num_pages))
        assert len(references) + pool.num_free == pool.num_pages
        if self.layout is RECURRENT:
            assert self.cache.state_slots.num_used == len(scheduler.running)


@pytest.mark.parametrize(
    ("layout", "boundary"),
    [
        (FULL, None),
        (FULL, 40),
        (None, None),
        (SLIDING, None),
        (MIXED, None),
        (MIXED, 40),
        (RECURRENT, None),
        (RECURRENT, 40),
    ],
    ids=[
        "full",
        "longrope",
        "padded",
        "sliding",
        "mixed",
        "mixed longrope",
        "recurrent",
        "recurrent longrope",
    ],
)
@settings(max_examples=60)
@given(ACTIONS, st.integers(0, 9), st.randoms(use_true_random=False))
def test_pages_are_conserved_and_hold_the_right_tokens(layout, boundary, actions, spare, random):
    num_pages = (layout or FULL).peak_pages(LONGEST) + spare
    simulation = Simulation(layout, boundary, num_pages, random)
    unfinished = simulation.final_lengths
    for kind, *arguments in actions:
        if kind == "add":
            simulation.add(*arguments)
        elif kind == "cancel" and unfinished:
            simulation.remove(list(unfinished)[arguments[0] % len(unfinished)])
        simulation.step()
        simulation.check_books()
    for _ in range(200 * len(unfinished)):
        simulation.step()
    assert unfinished == {}
    assert simulation.cache.usage == 0


def test_a_long_prompt_neither_freezes_a_stream_nor_blocks_a_short_one():
    scheduler = new_scheduler(1000, max_batch_size=4, step_tokens=512)
    stream = new_sequence([1])
    long = new_sequence([2] * 4000)
    short = new_sequence([3] * 20)
    for sequence in (stream, long, short):
        scheduler.add(sequence)
    num_steps = 0
    while len(long.tokens) == 4000:
        assert sum(chunk.size for chunk in step(scheduler, lambda _: 255)) <= 256
        num_steps += 1
    assert len(stream.tokens) == 1 + num_steps
    assert len(short.tokens) == 20 + num_steps


def test_a_big_request_makes_room_for_others():
    scheduler = new_scheduler(1000, max_batch_size=4, step_tokens=512)
    for token in range(100, 200):
        scheduler.add(new_sequence([token], request_id=1))
    step(scheduler)
    scheduler.add(new_sequence([2], request_id=2))
    assert Counter(chunk.sequence.request_id for chunk in step(scheduler)) == {1: 3, 2: 1}


def test_nothing_is_preempted_for_a_prompt_that_still_would_not_fit():
    scheduler = new_scheduler(256, max_batch_size=32, step_tokens=4096)
    for token in range(16):
        scheduler.add(new_sequence([token] * 100, request_id=1))
    step(scheduler)
    scheduler.add(new_sequence([99] * 4050, request_id=2))
    assert len(step(scheduler)) == 16


def test_many_decodes_do_not_starve_a_prefill():
    scheduler = new_scheduler(1000, max_batch_size=256, step_tokens=512)
    for token in range(255):
        scheduler.add(new_sequence([token]))
    step(scheduler)
    scheduler.add(new_sequence([999] * 600))
    assert step(scheduler)[-1].size == 512
    assert step(scheduler, lambda _: 0)[-1].size == 4


@pytest.mark.parametrize("layout", [FULL, SLIDING, MIXED], ids=["full", "sliding", "mixed"])
@pytest.mark.parametrize(("num_shared", "num_own"), [(100, 0), (96, 0), (5, 0), (100, 30)])
def test_what_sequences_share_is_computed_once(layout, num_shared, num_own):
    scheduler = new_scheduler(1000, max_batch_size=8, step_tokens=STEP_TOKENS, layout=layout)
    length = num_shared + num_own
    sequences = [new_sequence([1] * num_shared + [2 + n] * num_own) for n in range(8)]
    for sequence in sequences:
        scheduler.add(sequence)
    num_computed = 0
    while any(len(sequence.tokens) == length for sequence in sequences):
        num_computed += sum(chunk.size for chunk in step(scheduler) if chunk.start < length)
    num_cached = num_shared // PAGE_SIZE * PAGE_SIZE if num_own else num_shared - 1
    assert [sequence.num_cached for sequence in sequences] == [0, *[num_cached] * 7]
    assert num_computed == 8 * length - 7 * num_cached


def test_followers_go_on_when_their_leader_leaves():
    scheduler = new_scheduler(100, max_batch_size=8, step_tokens=40)
    leader = new_sequence([1] * 100)
    scheduler.add(leader)
    scheduler.add(new_sequence([1] * 100))
    assert [chunk.sequence for chunk in step(scheduler)] == [leader]
    scheduler.remove(leader)
    assert [(chunk.start, chunk.end) for chunk in step(scheduler)] == [(40, 80)]


def test_part_of_a_page_is_found_only_whole():
    """Otherwise the count of cached tokens would spell out another client's prompt."""
    scheduler = new_scheduler(100, max_batch_size=8, step_tokens=64)
    secret = list(range(24))
    for tokens, num_cached in ((secret, 0), ([*secret[:23], 99, 99], 16), ([*secret, 99, 99], 24)):
        sequence = new_sequence(list(tokens))
        scheduler.add(sequence)
        step(scheduler)
        assert sequence.num_cached == num_cached
