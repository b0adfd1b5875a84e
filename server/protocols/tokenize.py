"""These routes expose the tokenizer, as lm-evaluation-harness and vLLM's clients expect it."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from server.http.context import CurrentContext, RequestContext
from server.http.limits import check_tokenize_size
from server.http.openapi import json_body
from server.http.responses import json_response
from worker.api import Conversation, Integer, Json, List, RequestBody, RequestError, token_name

router = APIRouter(tags=["tokenizer"])

# This is far more than a context, because clients tokenize whole documents here and then cut them.
_MAX_DETOKENIZE_TOKENS = 1_000_000


class TokenizeRequest(Conversation):
    task = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody):
    task = None
    tokens: List[Integer] = Field(max_length=_MAX_DETOKENIZE_TOKENS)


@router.post("/tokenize", openapi_extra=json_body(TokenizeRequest, {"prompt": "Hello, world"}))
async def tokenize(context: CurrentContext) -> Response:
    body = await context.prepare(TokenizeRequest, _tokenize)
    return await json_response(body)


@router.post("/detokenize", openapi_extra=json_body(DetokenizeRequest, {"tokens": [28, 905]}))
async def detokenize(context: CurrentContext) -> Response:
    text = await context.prepare(DetokenizeRequest, _detokenize)
    return await json_response({"prompt": text})


@router.get("/tokenizer_info")
async def tokenizer_info(context: CurrentContext) -> Response:
    context.choose(None, "generate")
    return JSONResponse(context.engine_client.tokenizer_info())


def _tokenize(context: RequestContext, request: TokenizeRequest) -> Json:
    if (request.prompt is None) == (request.messages is None):
        raise RequestError("Give exactly one of prompt and messages.")

    if request.prompt is None:
        context.choose(request.model, "generate")
        check_tokenize_size(context.state.settings, request, "messages")
        token_ids = context.engine_client.tokenize(
            request, request.add_special_tokens, context.limits()
        )
    else:
        check_tokenize_size(context.state.settings, request, "prompt")
        token_ids = context.client.tokenize(request.prompt, request.add_special_tokens)

    body: Json = {
        "tokens": token_ids,
        "count": len(token_ids),
        "max_model_len": context.model.worker.info.context_length,
    }
    if request.return_token_strs:
        names = {
            token_id: token_name(context.client.token_bytes(token_id))
            for token_id in set(token_ids)
        }
        body["token_strs"] = lambda: [names[token_id] for token_id in token_ids]
    return body


def _detokenize(context: RequestContext, request: DetokenizeRequest) -> str:
    return context.client.detokenize(request.tokens, "tokens")
