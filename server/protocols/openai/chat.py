"""This module serves /v1/chat/completions."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter
from fastapi.responses import Response

from server.http.context import CurrentContext, RequestContext
from server.http.openapi import json_body
from server.protocols.openai.choices import ChoicesEncoder
from server.protocols.openai.requests import ChatRequest
from server.protocols.reply import send_reply
from server.protocols.turn import AssistantTurn, BlockEvent, OutputBlock
from streaming import TokenEvent, TokenScore
from worker.api import Json, Parser, token_name

router = APIRouter(tags=["openai"])

_EXAMPLE = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 32}
_MESSAGE_FIELD_BY_BLOCK_KIND = {"text": "content", "reasoning": "reasoning_content"}


@router.post("/v1/chat/completions", openapi_extra=json_body(ChatRequest, _EXAMPLE))
async def chat_completions(context: CurrentContext) -> Response:
    encoder = await context.prepare(ChatRequest, _submit)
    return await send_reply(context, encoder)


def _submit(context: RequestContext, request: ChatRequest) -> ChoicesEncoder:
    """Submit the request to the engine, and return the encoder for its reply."""
    prepared = context.submit(request.to_generation_request(), streamed=request.stream)
    choices = [
        _ChatChoiceBuilder(request, prepared.new_parser(), context.engine_client.token_bytes)
        for _ in prepared.engine_requests
    ]
    object_name = "chat.completion.chunk" if request.stream else "chat.completion"
    return ChoicesEncoder(
        context, request, prepared, choices, id_prefix="chatcmpl", object_name=object_name
    )


class _ChatChoiceBuilder:
    """This class builds one assistant message. In a stream it keeps nothing that it has sent."""

    def __init__(
        self, request: ChatRequest, parser: Parser, token_bytes: Callable[[int], bytes]
    ) -> None:
        self.num_tokens = 0
        self._streamed = request.stream
        self._turn = AssistantTurn(
            parser,
            single_tool_call=request.parallel_tool_calls is False,
            keeps_text=not request.stream,
        )
        self._token_bytes = token_bytes
        self._scores: list[TokenScore] = []

    def feed(self, token: TokenEvent) -> list[Json]:
        self.num_tokens += 1
        chunks = []
        for event in self._turn.feed(token):
            if delta := self._delta(event):
                chunks.append(_chunk_choice(delta))

        if token.score:
            if not self._streamed:
                self._scores.append(token.score)
            if not chunks:  # The token shows no text yet, but its score is still sent.
                chunks.append({"delta": {}, "finish_reason": None})
            chunks[-1]["logprobs"] = self._logprobs([token.score])

        if self.num_tokens == 1:  # The role comes first, in a chunk without log-probabilities.
            chunks.insert(0, _chunk_choice({"role": "assistant", "content": ""}))
        if token.finish_reason:
            chunks.append(_chunk_choice({}, self._turn.finish_reason))
        return chunks

    def final_choice(self) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        for block in self._turn.blocks:
            if field := _MESSAGE_FIELD_BY_BLOCK_KIND.get(block.kind):
                message[field] = message.get(field, "") + block.text
        if calls := self._turn.tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_tool_call(call, call.text) for call in calls]
        return {
            "message": message,
            "logprobs": self._logprobs(self._scores) if self._scores else None,
            "finish_reason": self._turn.finish_reason,
        }

    def _delta(self, event: BlockEvent) -> Json | None:
        """Return the `delta` of the chunk for a block event, or None if it needs no chunk."""
        block = event.block
        if event.type == "stop":
            return None
        if block.kind == "tool_call":
            if event.type == "start":
                call = _tool_call(block, arguments="")
            else:
                call = {"function": {"arguments": event.text}}
            return {"tool_calls": [{"index": self._turn.tool_calls.index(block), **call}]}
        if event.type == "start":
            return None
        return {_MESSAGE_FIELD_BY_BLOCK_KIND[block.kind]: event.text}

    def _logprobs(self, scores: list[TokenScore]) -> Json:
        # The JSON encoder calls each entry in turn, so that they are never all in memory at once.
        return {"content": [partial(self._logprob_with_alternatives, score) for score in scores]}

    def _logprob_with_alternatives(self, score: TokenScore) -> Json:
        entry = self._logprob_entry(score.token_id, score.logprob)
        entry["top_logprobs"] = [
            self._logprob_entry(token_id, logprob) for token_id, logprob in score.top
        ]
        return entry

    def _logprob_entry(self, token_id: int, logprob: float) -> Json:
        raw = self._token_bytes(token_id)
        return {"id": token_id, "token": token_name(raw), "logprob": logprob, "bytes": list(raw)}


def _chunk_choice(delta: Json, finish_reason: str | None = None) -> Json:
    return {"delta": delta, "logprobs": None, "finish_reason": finish_reason}


def _tool_call(block: OutputBlock, arguments: str) -> Json:
    function = {"name": block.tool_name, "arguments": arguments}
    return {"id": f"call_{block.id}", "type": "function", "function": function}
