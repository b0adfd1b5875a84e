"""A token streamer keeps events and errors in order between threads, and cancels once."""

import asyncio
import threading
from unittest.mock import Mock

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


def test_a_step_wakes_an_event_loop_once_for_all_its_streams(monkeypatch):
    async def check():
        loop = asyncio.get_running_loop()
        wake_loop = Mock(wraps=loop.call_soon_threadsafe)
        monkeypatch.setattr(loop, "call_soon_threadsafe", wake_loop)
        streamers = [TokenStreamer() for _ in range(3)]
        readings = [asyncio.create_task(anext(streamer)) for streamer in streamers]
        await asyncio.sleep(0)

        TokenStreamer.put_many(
            [(streamer, TokenEvent(index, "")) for index, streamer in enumerate(streamers)]
        )
        events = await asyncio.wait_for(asyncio.gather(*readings), 30)
        assert [event.token_id for event in events] == [0, 1, 2]
        assert wake_loop.call_count == 1

    asyncio.run(check())


def test_a_closed_event_loop_does_not_keep_another_from_waking():
    async def start_reading(streamer):
        reading = asyncio.create_task(anext(streamer))
        await asyncio.sleep(0)
        return reading

    abandoned = TokenStreamer()
    asyncio.run(start_reading(abandoned))

    async def check():
        streamer = TokenStreamer()
        reading = await start_reading(streamer)
        TokenStreamer.put_many([(abandoned, TokenEvent(0, "")), (streamer, TokenEvent(1, ""))])
        assert (await asyncio.wait_for(reading, 30)).token_id == 1

    asyncio.run(check())
