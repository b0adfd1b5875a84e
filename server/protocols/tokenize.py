"""The tokenizer, as lm-evaluation-harness asks for it."""

from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from server.http.exchange import CurrentExchange
from server.http.openapi import json_body
from worker.errors import RequestError
from worker.intake.request import Body, Integer, Message

router = APIRouter(tags=["tokenizer"])

_MOST_TOKENS = 1_000_000  # whole documents are tokenised here, to be cut into contexts


class TokenizeRequest(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Message] | None = Field(None, min_length=1)


class DetokenizeRequest(Body):
    tokens: list[Integer] = Field(max_length=_MOST_TOKENS)


@router.post("/tokenize", openapi_extra=json_body(TokenizeRequest, {"prompt": "Hello, world"}))
async def tokenize(exchange: CurrentExchange) -> Response:
    jobs = exchange.service.worker.jobs

    def work(request: TokenizeRequest) -> dict[str, Any]:
        if request.messages is not None and request.prompt is None:
            ids = jobs.chat.encode(request.messages, jobs.context)
        elif request.prompt is not None and request.messages is None:
            ids = jobs.codec.encode_prompt(request.prompt, request.add_special_tokens, "prompt")
        else:
            raise RequestError("Give exactly one of prompt and messages.")
        return {"tokens": ids, "count": len(ids), "max_model_len": jobs.context}

    return JSONResponse(await exchange.prepare(TokenizeRequest, work))


@router.post("/detokenize", openapi_extra=json_body(DetokenizeRequest, {"tokens": [28, 905]}))
async def detokenize(exchange: CurrentExchange) -> Response:
    codec = exchange.service.worker.jobs.codec

    def work(request: DetokenizeRequest) -> str:
        codec.require_known(request.tokens, "tokens")
        return codec.decode(request.tokens, keep_special=True)

    return JSONResponse({"prompt": await exchange.prepare(DetokenizeRequest, work)})


@router.get("/tokenizer_info")
async def tokenizer_info(exchange: CurrentExchange) -> Response:
    jobs = exchange.service.worker.jobs
    names = ("eos_token", "bos_token", "pad_token")
    tokens = {name: getattr(jobs.codec.tokenizer, name, None) for name in names}
    return JSONResponse({**tokens, "chat_template": jobs.chat.template()})
