"""/v1/chat/completions."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fastapi import APIRouter
from fastapi.responses import Response

from server.http.body import require_few_sequences
from server.http.exchange import CurrentExchange
from server.http.openapi import json_body
from server.http.state import Service
from server.protocols.openai.replies import Json, Reply, require_model, token_name
from server.protocols.openai.requests import ChatRequest
from server.protocols.openai.tools import ToolPlan
from streaming import TokenEvent, TokenScore
from worker.errors import RequestError
from worker.replies.calls import Call, Parser, Reasoning

router = APIRouter(tags=["openai"])

_EXAMPLE = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 32}


@router.post("/v1/chat/completions", openapi_extra=json_body(ChatRequest, _EXAMPLE))
async def chat_completions(exchange: CurrentExchange) -> Response:
    reply = await exchange.prepare(ChatRequest, partial(_prepare, exchange.service))
    return await reply.send(exchange)


def _prepare(service: Service, request: ChatRequest) -> Reply:
    require_model(service.settings, request.model)
    require_few_sequences(service.settings, request.n, "n")
    if request.top_logprobs and not request.logprobs:
        raise RequestError("it needs logprobs to be true", "top_logprobs")
    builder, variables = service.worker.jobs, request.chat_template_kwargs
    if request.reasoning_effort is not None:
        if "reasoning_effort" not in (builder.chat.template() or ""):
            raise RequestError("this model's chat template has no such setting", "reasoning_effort")
        variables = {"reasoning_effort": request.reasoning_effort, **variables}

    plan = ToolPlan(request, builder)
    ids = builder.chat.encode(request.messages, builder.context, plan.tools, variables)
    limit = request.max_completion_tokens or request.max_tokens
    jobs = [
        replace(
            job,
            logprobs=request.top_logprobs if request.logprobs else None,
            keep_special_tokens=plan.needs_special_tokens,
        )
        for job in builder.build(
            request, [ids], "messages", limit, copies=request.n, grammar=plan.grammar
        )
    ]
    most_calls = 1 if request.parallel_tool_calls is False else None
    choices = [_Choice(plan.parser(ids), most_calls, builder.codec.token_bytes) for _ in jobs]
    return Reply(request, jobs, choices, "chat.completion")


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
        self._scores: list[Json] = []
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
            self._scores.append(self._score(event.score))
            if len(chunks) == (self.tokens == 1):  # the role's chunk stays bare
                chunks.append({"delta": {}, "finish_reason": None})
            chunks[-1]["logprobs"] = {"content": self._scores[-1:]}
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
        logprobs = {"content": self._scores} if self._scores else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish}

    def _score(self, score: TokenScore) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = self._spell(token)
            return {"token": token_name(raw), "logprob": logprob, "bytes": list(raw)}

        top = [entry(*pair) for pair in score.top]
        return {**entry(score.token_id, score.logprob), "top_logprobs": top}
