"""A request's tokens are sent in batches, which lose nothing and keep no other request waiting."""

import asyncio
from types import SimpleNamespace

import pytest

from server.http.generation import Generation
from server.http.request_log import RequestLog
from server.protocols.reply import ReplyEncoder, send_reply
from streaming import TokenEvent, TokenStreamer, Usage


def generation_with(token_ids, num_streams=1, log=None):
    """Return a generation and its streamers, in each of which these tokens are waiting."""
    streamers = [TokenStreamer() for _ in range(num_streams)]
    for streamer in streamers:
        for token_id in token_ids:
            streamer.put(TokenEvent(token_id, ""))
    generation = Generation(log or RequestLog("id", "POST", "/"), max_stream_delay=0)
    generation.attach(streamers)
    return generation, streamers


@pytest.mark.parametrize("num_streams", [1, 2])
def test_waiting_tokens_come_in_bounded_batches_before_an_error(num_streams):
    generation, streamers = generation_with(range(21), num_streams)
    streamers[-1].fail(KeyError("broken"))
    batches = []

    async def read():
        async for batch in generation.event_batches():
            batches.append(list(batch))

    with pytest.raises(KeyError, match="broken"):
        asyncio.run(read())
    assert [len(batch) for batch in batches] == {1: [16, 5], 2: [16, 16, 10]}[num_streams]
    for index in range(num_streams):
        events = [event for batch in batches for owner, event in batch if owner == index]
        assert [event.token_id for event in events] == list(range(21))


def test_a_reader_that_always_finds_a_token_lets_other_tasks_run():
    generation, [streamer] = generation_with([0])

    async def count_tokens_until_another_task_runs():
        other_task = asyncio.create_task(asyncio.sleep(0))
        count = 0
        async for _ in generation.events():
            count += 1
            if other_task.done() or count == 100:
                break
            streamer.put(TokenEvent(count, ""))
        return count

    assert asyncio.run(count_tokens_until_another_task_runs()) < 100


class FailingEncoder(ReplyEncoder):
    """This encoder sends each token's id, and fails at the id 2."""

    add_token = response_body = end_events = None

    def token_events(self, index, token):
        if token.token_id == 2:
            raise ValueError("broken")
        return [token.token_id]

    def error_events(self, error):
        return [str(error)]


def test_an_encoder_that_fails_within_a_batch_still_sends_the_earlier_tokens():
    log = RequestLog("id", "POST", "/")
    generation, [streamer] = generation_with(range(4), log=log)
    streamer.put(TokenEvent(4, "", finish_reason="stop", usage=Usage(1, 5, 0)))

    async def chunks():
        context = SimpleNamespace(generation=generation)
        response = await send_reply(context, FailingEncoder(streamed=True))
        return [chunk async for chunk in response.body_iterator]

    assert asyncio.run(chunks()) == [b'data: 0\n\ndata: 1\n\ndata: "broken"\n\n']
    assert log.outcome == "error"
