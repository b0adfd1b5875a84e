"""This module serves /generate_stream, as GLM-4-Voice's model server does, and /generate."""

from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass
from functools import partial

from fastapi import APIRouter
from fastapi.responses import Response, StreamingResponse

from server.http.context import CurrentContext, RequestContext
from server.http.errors import status_and_message
from server.http.generation import IndexedEvent
from server.http.openapi import json_body
from server.http.responses import json_response
from streaming import TokenEvent
from worker.api import GenerateRequest, Json, List, error_line, score_fields, token_line

router = APIRouter(tags=["generate"])

_EXAMPLE = {"prompt": "The capital of France is", "max_new_tokens": 16}
# These headers stop proxies such as nginx from buffering or caching the stream.
_STREAM_HEADERS = {"X-Accel-Buffering": "no", "Cache-Control": "no-store"}


class NdjsonResponse(StreamingResponse):
    media_type = "application/x-ndjson"


# The body of /generate is that of /generate_stream, but may have a list of prompts.
class BatchRequest(GenerateRequest):
    prompt: str | List[str] | None = None  # type: ignore[assignment]


@dataclass(frozen=True)
class _SubmittedBatch:
    num_prompts: int
    is_list: bool  # A list of prompts gets a list of answers, even if it has only one.


@router.post(
    "/generate_stream",
    response_class=NdjsonResponse,
    openapi_extra=json_body(GenerateRequest, _EXAMPLE),
)
async def generate_stream(context: CurrentContext) -> Response:
    """One JSON line for each token. The last also has `finish_reason` and `usage`."""
    await context.prepare(GenerateRequest, _submit_stream)
    event_batches = context.generation.event_batches()
    # The response starts only with the first token, so an earlier error gets its own HTTP status.
    first_events = await anext(event_batches)

    async def lines() -> AsyncIterator[bytes]:
        yield _token_lines(first_events)
        try:
            async for events in event_batches:
                yield _token_lines(events)
        except Exception as error:
            _, message = status_and_message(error)
            yield error_line(message)

    return NdjsonResponse(lines(), headers=_STREAM_HEADERS)


@router.post("/generate", openapi_extra=json_body(BatchRequest, _EXAMPLE))
async def generate(context: CurrentContext) -> Response:
    """The whole answer at once. A list of prompts gives a list of answers."""
    batch = await context.prepare(BatchRequest, _submit_batch)
    sequences: list[list[TokenEvent]] = [[] for _ in range(batch.num_prompts)]
    async for index, token in context.generation.events():
        sequences[index].append(token)
    answers = [partial(_build_answer, tokens) for tokens in sequences]
    return await json_response(answers if batch.is_list else answers[0])


def _token_lines(events: list[IndexedEvent]) -> bytes:
    return b"".join(token_line(token) for _, token in events)


def _submit_stream(context: RequestContext, request: GenerateRequest) -> None:
    context.submit(request.to_generation_request(), streamed=True)


def _submit_batch(context: RequestContext, request: BatchRequest) -> _SubmittedBatch:
    prepared = context.submit(request.to_generation_request(), streamed=False)
    return _SubmittedBatch(len(prepared.prompts), is_list=isinstance(request.prompt, list))


def _build_answer(tokens: list[TokenEvent]) -> Json:
    """Return /generate's answer for one finished sequence."""
    last_token = tokens[-1]
    answer: Json = {
        "text": "".join(token.text for token in tokens),
        "token_ids": [token.token_id for token in tokens],
        "finish_reason": last_token.finish_reason,
        "usage": asdict(last_token.usage) if last_token.usage else None,
        "error_code": 0,
    }
    logprobs = [partial(score_fields, token.score) for token in tokens if token.score]
    if logprobs:
        answer["logprobs"] = logprobs
    return answer
