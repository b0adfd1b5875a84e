"""/v1/chat/completions."""

import uuid
from collections.abc import Callable
from functools import partial

from fastapi import APIRouter
from fastapi.responses import Response

from server.http.exchange import CurrentExchange, Exchange
from server.http.openapi import json_body
from server.protocols.openai.replies import Reply
from server.protocols.openai.requests import ChatRequest
from streaming import TokenEvent, TokenScore
from worker.intake.json_values import Json
from worker.replies.pieces import Call, Parser, Reasoning, token_name

router = APIRouter(tags=["openai"])

_EXAMPLE = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 32}


@router.post("/v1/chat/completions", openapi_extra=json_body(ChatRequest, _EXAMPLE))
async def chat_completions(exchange: CurrentExchange) -> Response:
    return await (await exchange.prepare(ChatRequest, _prepare)).send(exchange)


def _prepare(exchange: Exchange, request: ChatRequest) -> Reply:
    prepared, spell = exchange.start(request.order(), request.stream), exchange.door.token_bytes
    most_calls = 1 if request.parallel_tool_calls is False else None
    choices = [_Choice(prepared.new_parser(), most_calls, spell) for _ in range(request.n)]
    return Reply(request, prepared, choices, "chat.completion")


class _Choice:
    def __init__(
        self, parser: Parser, most_calls: int | None, spell: Callable[[int], bytes]
    ) -> None:
        self.tokens = 0
        self._parser = parser
        self._most_calls = most_calls
        self._spell = spell
        self._texts: dict[str, list[str]] = {"content": [], "reasoning_content": []}
        self._calls: list[Json] = []
        self._scores: list[TokenScore] = []
        self._finish: str | None = None

    def feed(self, event: TokenEvent) -> list[Json]:
        deltas: list[Json] = [] if self.tokens else [{"role": "assistant", "content": ""}]
        self.tokens += 1
        pieces = self._parser.feed(event.text)
        for piece in pieces + self._parser.finish() if event.finish_reason else pieces:
            if not isinstance(piece, Call):
                key = "reasoning_content" if isinstance(piece, Reasoning) else "content"
                self._texts[key].append(piece)
                deltas.append({key: piece})
            elif len(self._calls) != self._most_calls:
                function = {"name": piece.name, "arguments": piece.arguments}
                call = {
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": function,
                }
                deltas.append({"tool_calls": [{"index": len(self._calls), **call}]})
                self._calls.append(call)
        chunks: list[Json] = [
            {"delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas
        ]
        if event.score:
            self._scores.append(event.score)
            if len(chunks) == (self.tokens == 1):  # the role's chunk stays bare
                chunks.append({"delta": {}, "finish_reason": None})
            chunks[-1]["logprobs"] = self._logprobs([event.score])
        if event.finish_reason:
            called = self._calls and event.finish_reason == "stop"
            self._finish = "tool_calls" if called else event.finish_reason
            chunks.append({"delta": {}, "logprobs": None, "finish_reason": self._finish})
        return chunks

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self._texts["content"])}
        if self._texts["reasoning_content"]:
            message["reasoning_content"] = "".join(self._texts["reasoning_content"])
        if self._calls:
            message.update(content=message["content"] or None, tool_calls=self._calls)
        logprobs = self._logprobs(self._scores) if self._scores else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish}

    def _logprobs(self, scores: list[TokenScore]) -> Json:
        return {"content": [partial(self._score, score) for score in scores]}

    def _score(self, score: TokenScore) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = self._spell(token)
            return {"token": token_name(raw), "logprob": logprob, "bytes": list(raw)}

        top = [entry(*pair) for pair in score.top]
        return {**entry(score.token_id, score.logprob), "top_logprobs": top}
