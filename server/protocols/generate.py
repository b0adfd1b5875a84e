"""/generate_stream, as GLM-4-Voice's model server has it, and /generate."""

from collections.abc import AsyncIterator
from dataclasses import asdict
from functools import partial

from fastapi import APIRouter
from fastapi.responses import Response, StreamingResponse

from server.http.errors import status_and_message
from server.http.exchange import CurrentExchange, Exchange
from server.http.openapi import json_body
from server.http.responses import json_response
from streaming import TokenEvent
from worker.api import GenerateRequest, Json, List, error_line, score_fields, token_line

router = APIRouter(tags=["generate"])

_EXAMPLE = {"prompt": "The capital of France is", "max_new_tokens": 16}


class NdjsonResponse(StreamingResponse):
    media_type = "application/x-ndjson"


class BatchRequest(GenerateRequest):
    prompt: str | List[str] | None = None  # type: ignore[assignment]


@router.post(
    "/generate_stream",
    response_class=NdjsonResponse,
    openapi_extra=json_body(GenerateRequest, _EXAMPLE),
)
async def generate_stream(exchange: CurrentExchange) -> Response:
    """One JSON line for each token. The last also has `finish_reason` and `usage`."""
    await exchange.prepare(GenerateRequest, lambda _, body: exchange.start(body.order(), True))
    events = exchange.events()
    _, first = await anext(events)  # until now, an error can still have its own status

    async def lines() -> AsyncIterator[bytes]:
        yield token_line(first)
        try:
            async for _, event in events:
                yield token_line(event)
        except Exception as error:
            yield error_line(status_and_message(error)[1])

    return NdjsonResponse(lines(), headers={"X-Accel-Buffering": "no", "Cache-Control": "no-store"})


@router.post("/generate", openapi_extra=json_body(BatchRequest, _EXAMPLE))
async def generate(exchange: CurrentExchange) -> Response:
    """The whole answer at once. A list of prompts gives a list of answers."""
    count, is_list = await exchange.prepare(BatchRequest, _start)
    events: list[list[TokenEvent]] = [[] for _ in range(count)]
    async for index, event in exchange.events():
        events[index].append(event)
    answers = [partial(_answer, sequence) for sequence in events]
    return await json_response(answers if is_list else answers[0])


def _start(exchange: Exchange, request: BatchRequest) -> tuple[int, bool]:
    prepared = exchange.start(request.order(), streamed=False)
    return len(prepared.prompts), isinstance(request.prompt, list)


def _answer(events: list[TokenEvent]) -> Json:
    last = events[-1]
    answer = {
        "text": "".join(event.text for event in events),
        "token_ids": [event.token_id for event in events],
        "finish_reason": last.finish_reason,
        "usage": last.usage and asdict(last.usage),
        "error_code": 0,
    }
    scores = [partial(score_fields, event.score) for event in events if event.score]
    return {**answer, "logprobs": scores} if scores else answer
