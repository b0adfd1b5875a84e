"""/generate_stream, as GLM-4-Voice's model server has it, and /generate."""

from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response, StreamingResponse

from server.http.body import require_few_sequences
from server.http.errors import status_and_message
from server.http.exchange import CurrentExchange
from server.http.openapi import json_body
from streaming import TokenEvent
from worker.engine.job import Job
from worker.errors import RequestError
from worker.intake.request import GenerateRequest
from worker.replies.ndjson import error_line, score_fields, token_line

router = APIRouter(tags=["generate"])

_EXAMPLE = {"prompt": "The capital of France is", "max_new_tokens": 16}


class NdjsonResponse(StreamingResponse):
    media_type = "application/x-ndjson"


class BatchRequest(GenerateRequest):
    prompt: str | list[str] | None = None  # type: ignore[assignment]


@router.post(
    "/generate_stream",
    response_class=NdjsonResponse,
    openapi_extra=json_body(GenerateRequest, _EXAMPLE),
)
async def generate_stream(exchange: CurrentExchange) -> Response:
    """One JSON line for each token. The last also has `finish_reason` and `usage`."""
    job = await exchange.prepare(GenerateRequest, exchange.service.worker.jobs.from_request)
    events = exchange.submit([job])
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
    service = exchange.service

    def build(request: BatchRequest) -> tuple[list[Job], bool]:
        if not isinstance(request.prompt, list):
            return [service.worker.jobs.from_request(request)], False
        if not request.prompt:
            raise RequestError("it is empty", "prompt")
        require_few_sequences(service.settings, len(request.prompt), "prompt")
        singles = [request.model_copy(update={"prompt": prompt}) for prompt in request.prompt]
        return [service.worker.jobs.from_request(single) for single in singles], True

    jobs, is_list = await exchange.prepare(BatchRequest, build)
    events: list[list[TokenEvent]] = [[] for _ in jobs]
    async for index, event in exchange.submit(jobs):
        events[index].append(event)
    answers = [_answer(sequence) for sequence in events]
    return JSONResponse(answers if is_list else answers[0])


def _answer(events: list[TokenEvent]) -> dict[str, Any]:
    last = events[-1]
    answer = {
        "text": "".join(event.text for event in events),
        "token_ids": [event.token_id for event in events],
        "finish_reason": last.finish_reason,
        "usage": last.usage and asdict(last.usage),
        "error_code": 0,
    }
    scores = [score_fields(event.score) for event in events if event.score]
    return {**answer, "logprobs": scores} if scores else answer
