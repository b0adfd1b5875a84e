import asyncio
import cProfile
import pstats
import threading

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from streaming import TokenEvent, TokenStreamer
from streaming.detokenizer import Detokenizer
from streaming.stops import StopMatcher
from tests.support import SMOL
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.tokenizer import load_tokenizer
from worker.tokenizer import Tokenizer

TEXTS = st.text(st.sampled_from("the wall.\n  é你好🙂👩‍🔬"), max_size=30)


@pytest.fixture(scope="module", params=["byte-level", "baichuan", "phi", "glm4", "chatglm3"])
def tokenizer(request, old_checkpoint):
    if request.param == "byte-level":
        return Tokenizer(AutoTokenizer.from_pretrained(SMOL), 50000)
    folder = old_checkpoint(request.param)
    return Tokenizer(load_tokenizer(ModelClasses(Checkpoint.find(str(folder)), trusted=True)), 448)


def pieces_of(tokenizer, ids, prompt=()):
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    return [*map(detokenizer.feed, ids), detokenizer.flush()]


@given(prompt=TEXTS, text=TEXTS)
@example(prompt="the", text=" wall")
@example(prompt="", text="   a")
def test_pieces_join_to_the_whole_text(tokenizer, prompt, text):
    before, ids = tokenizer.encode(prompt, True), tokenizer.encode_continuation(text)
    assert tokenizer.decode(before) + "".join(
        pieces_of(tokenizer, ids, before)
    ) == tokenizer.decode(before + ids)


@given(text=TEXTS, cut=st.integers(0, 40))
def test_a_cut_shows_only_at_the_end(tokenizer, text, cut):
    *pieces, last = pieces_of(tokenizer, tokenizer.encode(f"a{text}", False)[:cut])
    assert f"a{text}".startswith("".join(pieces) + last.rstrip("\ufffd"))


def test_unknown_and_control_ids_add_nothing(tokenizer):
    noise = [tokenizer.vocab_size - 1, tokenizer.hf_tokenizer.eos_token_id]
    ids = [i for token in tokenizer.encode("the wall 🙂 is", False) for i in (token, *noise)]
    assert "".join(pieces_of(tokenizer, ids)) == "the wall 🙂 is"


def test_endless_invalid_bytes_are_not_held_for_ever(tokenizer):
    stray = next(i for i in range(400) if tokenizer.token_bytes(i) == b"\x80")
    pieces = pieces_of(tokenizer, [stray] * 200 + tokenizer.encode_continuation(" the"))
    assert "".join(pieces) == "\ufffd" * 200 + " the"
    assert max(map(len, pieces)) < 50


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4)))
@example(["AB", "CD", "EF", "GH"], ["DEFG"])
@example(["CD", "EF", "x"], ["DEFG"])
def test_stop_strings_however_the_text_is_split(pieces, stops):
    text, matcher = "".join(pieces), StopMatcher(stops)
    ends = [n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))]
    cut = ends[0] - max(len(s) for s in stops if text[: ends[0]].endswith(s)) if ends else None
    assert "".join(map(matcher.feed, pieces)) + matcher.flush() == text[:cut]
    assert matcher.stopped == bool(ends)


def test_a_near_miss_costs_no_more_for_being_long():
    def calls_for(length):
        matcher = StopMatcher(["a" * length + f"b{number}" for number in range(64)])
        assert matcher.feed("a" * length) == ""
        with cProfile.Profile() as profile:
            passed = [matcher.feed("aaaa") for _ in range(20)] + [matcher.feed("c")]
        assert "".join(passed) == "a" * (length + 80) + "c"
        return pstats.Stats(profile).total_calls

    # Each character that was held back is ruled out once, whatever the number of stops.
    assert calls_for(1000) - calls_for(10) < 10 * 1000
    assert calls_for(10) < 10 * 100


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_error_follows_the_events_before_it(asynchronous):
    streamer, seen = TokenStreamer(), []

    def produce():
        for token in range(500):
            streamer.put(TokenEvent(token, ""))
        streamer.fail(KeyError("broken"))

    async def read():
        async for event in streamer:
            seen.append(event)

    threading.Thread(target=produce).start()
    with pytest.raises(KeyError, match="broken"):
        asyncio.run(read()) if asynchronous else seen.extend(streamer)
    assert [event.token_id for event in seen] == list(range(500))


def test_closing_cancels_unfinished_work_once_and_frees_the_reader():
    cancels = []
    unfinished, finished = (TokenStreamer(lambda: cancels.append(1)) for _ in range(2))
    finished.put(TokenEvent(1, "", "stop"))
    finished.close()
    threading.Timer(0.01, unfinished.close).start()
    with unfinished:
        assert list(unfinished) == []
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join()
    assert cancels == [1]
