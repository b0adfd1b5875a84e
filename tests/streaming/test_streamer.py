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
