"""/v1/chat/completions."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter
from fastapi.responses import Response

from server.http.exchange import CurrentExchange, Exchange
from server.http.openapi import json_body
from server.protocols.openai.replies import Reply
from server.protocols.openai.requests import ChatRequest
from server.protocols.turn import Block, Turn
from streaming import TokenEvent, TokenScore
from worker.api import Json, Parser, token_name

router = APIRouter(tags=["openai"])

_FIELDS = {"text": "content", "reasoning": "reasoning_content"}
_EXAMPLE = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 32}


@router.post("/v1/chat/completions", openapi_extra=json_body(ChatRequest, _EXAMPLE))
async def chat_completions(exchange: CurrentExchange) -> Response:
    return await (await exchange.prepare(ChatRequest, _prepare)).send(exchange)


def _prepare(exchange: Exchange, request: ChatRequest) -> Reply:
    prepared, spell = exchange.start(request.order(), request.stream), exchange.client.token_bytes
    one_call = request.parallel_tool_calls is False
    choices = [
        _Choice(prepared.new_parser(), one_call, request.stream, spell)
        for _ in prepared.engine_requests
    ]
    return Reply(request, prepared, choices, "chat.completion")


class _Choice:
    def __init__(
        self, parser: Parser, one_call: bool, streamed: bool, spell: Callable[[int], bytes]
    ) -> None:
        """A streamed choice keeps nothing of what it has sent."""
        self.tokens = 0
        self._turn = Turn(parser, one_call, keeps_text=not streamed)
        self._streamed = streamed
        self._spell = spell
        self._scores: list[TokenScore] = []

    def feed(self, event: TokenEvent) -> list[Json]:
        deltas: list[Json] = [] if self.tokens else [{"role": "assistant", "content": ""}]
        self.tokens += 1
        for change in self._turn.feed(event):
            block = change.block
            if change.what == "more" and block.kind != "call":
                deltas.append({_FIELDS[block.kind]: change.text})
            elif change.what != "close" and block.kind == "call":
                more = {"function": {"arguments": change.text}}
                call = _call(block, "") if change.what == "open" else more
                deltas.append({"tool_calls": [{"index": self._turn.calls.index(block), **call}]})
        chunks: list[Json] = [
            {"delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas
        ]
        if event.score:
            if not self._streamed:
                self._scores.append(event.score)
            if len(chunks) == (self.tokens == 1):  # the role's chunk stays bare
                chunks.append({"delta": {}, "finish_reason": None})
            chunks[-1]["logprobs"] = self._logprobs([event.score])
        if event.finish_reason:
            chunks.append({"delta": {}, "logprobs": None, "finish_reason": self._finish})
        return chunks

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        for block in self._turn.blocks:
            if key := _FIELDS.get(block.kind):
                message[key] = message.get(key, "") + block.text
        if calls := [_call(block, block.text) for block in self._turn.calls]:
            message.update(content=message["content"] or None, tool_calls=calls)
        logprobs = self._logprobs(self._scores) if self._scores else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish}

    @property
    def _finish(self) -> str | None:
        return "tool_calls" if self._turn.ending == "calls" else self._turn.ending

    def _logprobs(self, scores: list[TokenScore]) -> Json:
        return {"content": [partial(self._score, score) for score in scores]}

    def _score(self, score: TokenScore) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = self._spell(token)
            return {"id": token, "token": token_name(raw), "logprob": logprob, "bytes": list(raw)}

        top = [entry(*pair) for pair in score.top]
        return {**entry(score.token_id, score.logprob), "top_logprobs": top}


def _call(block: Block, arguments: str) -> Json:
    function = {"name": block.name, "arguments": arguments}
    return {"id": f"call_{block.id}", "type": "function", "function": function}
