"""The tokenizer, as lm-evaluation-harness and vLLM's clients ask for it."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from server.http.exchange import CurrentExchange, Exchange
from server.http.limits import require_little_text
from server.http.openapi import json_body
from server.http.responses import json_response
from worker.api import Conversation, Integer, Json, List, RequestBody, RequestError, token_name

router = APIRouter(tags=["tokenizer"])

_MOST_TOKENS = 1_000_000  # whole documents are tokenised here, to be cut into contexts


class TokenizeRequest(Conversation):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody):
    tokens: List[Integer] = Field(max_length=_MOST_TOKENS)


@router.post("/tokenize", openapi_extra=json_body(TokenizeRequest, {"prompt": "Hello, world"}))
async def tokenize(exchange: CurrentExchange) -> Response:
    return await json_response(await exchange.prepare(TokenizeRequest, _tokenize))


def _tokenize(exchange: Exchange, request: TokenizeRequest) -> Json:
    state, text = exchange.state, request.prompt
    if (text is None) == (request.messages is None):
        raise RequestError("Give exactly one of prompt and messages.")
    require_little_text(state.settings, request, "messages" if text is None else "prompt")
    ids = exchange.client.tokenize(request if text is None else text, request.add_special_tokens)
    answer: Json = {"tokens": ids, "count": len(ids), "max_model_len": state.info.context_length}
    if request.return_token_strs:
        names = {token: token_name(exchange.client.token_bytes(token)) for token in set(ids)}
        answer["token_strs"] = lambda: [names[token] for token in ids]
    return answer


@router.post("/detokenize", openapi_extra=json_body(DetokenizeRequest, {"tokens": [28, 905]}))
async def detokenize(exchange: CurrentExchange) -> Response:
    text = await exchange.prepare(
        DetokenizeRequest,
        lambda _, request: exchange.client.detokenize(request.tokens, "tokens"),
    )
    return await json_response({"prompt": text})


@router.get("/tokenizer_info")
async def tokenizer_info(exchange: CurrentExchange) -> Response:
    return JSONResponse(exchange.client.tokenizer_info())
