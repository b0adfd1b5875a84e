"""A token streamer keeps events and errors in order between threads, and cancels once."""

import asyncio
import threading

import pytest

from streaming import TokenEvent, TokenStreamer


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_error_follows_the_events_before_it(asynchronous):
    streamer = TokenStreamer()
    received = []

    def produce():
        for token_id in range(500):
            streamer.put(TokenEvent(token_id, ""))
        streamer.fail(KeyError("broken"))

    async def read_asynchronously():
        async for event in streamer:
            received.append(event)

    threading.Thread(target=produce).start()
    with pytest.raises(KeyError, match="broken"):
        if asynchronous:
            asyncio.run(read_asynchronously())
        else:
            received.extend(streamer)
    assert [event.token_id for event in received] == list(range(500))


def test_closing_cancels_unfinished_work_once_and_frees_the_reader():
    cancelled = []
    finished = TokenStreamer(on_cancel=lambda: cancelled.append("finished"))
    finished.put(TokenEvent(1, "", finish_reason="stop"))
    finished.close()

    unfinished = TokenStreamer(on_cancel=lambda: cancelled.append("unfinished"))
    closer = threading.Timer(0.01, unfinished.close)
    closer.start()
    with unfinished:
        assert list(unfinished) == []
    closer.join()
    assert cancelled == ["unfinished"]


async def read_after_a_burst(max_delay):
    """Return a streamer whose tokens have come quickly, and a task that waits for its next one."""
    streamer = TokenStreamer()
    streamer.max_delay = max_delay
    for token_id in range(2):
        streamer.put(TokenEvent(token_id, ""))
        await anext(streamer)
    reading = asyncio.create_task(anext(streamer, None))
    await asyncio.sleep(0)
    return streamer, reading


async def is_done_at_once(task):
    for _ in range(5):
        await asyncio.sleep(0)
    return task.done()


@pytest.mark.parametrize(
    "end",
    [
        lambda streamer: streamer.put(TokenEvent(3, "", finish_reason="stop")),
        lambda streamer: streamer.fail(KeyError("broken")),
        lambda streamer: streamer.close(),
    ],
    ids=["finish", "fail", "close"],
)
def test_a_fast_streams_tokens_wait_but_its_end_does_not(end):
    async def check():
        streamer, reading = await read_after_a_burst(max_delay=1e9)
        streamer.put(TokenEvent(2, ""))
        assert not await is_done_at_once(reading)
        end(streamer)
        assert await is_done_at_once(reading)

    asyncio.run(check())


def test_a_waiting_token_arrives_even_if_no_other_follows():
    async def check():
        streamer, reading = await read_after_a_burst(max_delay=0.05)
        streamer.put(TokenEvent(2, ""))
        assert (await asyncio.wait_for(reading, 30)).token_id == 2

    asyncio.run(check())


def test_no_token_waits_without_a_delay_or_at_the_start():
    async def check():
        streamer, reading = await read_after_a_burst(max_delay=0)
        streamer.put(TokenEvent(2, ""))
        assert await is_done_at_once(reading)

        streamer = TokenStreamer()
        streamer.max_delay = 1e9
        for token_id in range(2):
            reading = asyncio.create_task(anext(streamer))
            await asyncio.sleep(0)
            streamer.put(TokenEvent(token_id, ""))
            assert await is_done_at_once(reading)

    asyncio.run(check())
