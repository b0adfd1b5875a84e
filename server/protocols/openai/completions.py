"""/v1/completions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter
from fastapi.responses import Response

from server.http.body import require_few_sequences
from server.http.exchange import CurrentExchange
from server.http.openapi import json_body
from server.http.state import Service
from server.protocols.openai.replies import Json, Reply, require_model, token_name
from server.protocols.openai.requests import CompletionRequest
from streaming import TokenEvent, TokenScore
from worker.engine.job import Job

router = APIRouter(tags=["openai"])

_DEFAULT_TOKENS = 16
_EXAMPLE = {"prompt": "The capital of France is", "max_tokens": 16}


@router.post("/v1/completions", openapi_extra=json_body(CompletionRequest, _EXAMPLE))
async def completions(exchange: CurrentExchange) -> Response:
    reply = await exchange.prepare(CompletionRequest, partial(_prepare, exchange.service))
    return await reply.send(exchange)


def _prepare(service: Service, request: CompletionRequest) -> Reply:
    require_model(service.settings, request.model)
    builder, given = service.worker.jobs, request.prompt
    single = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts: list[Any] = [given] if single else list(given)
    require_few_sequences(service.settings, len(prompts) * request.n, "n" if single else "prompt")
    special = request.add_special_tokens
    ids = [builder.encode(p, special) if isinstance(p, str) else p for p in prompts]
    limits = (request.max_completion_tokens, request.max_tokens, _DEFAULT_TOKENS)
    limit = next(value for value in limits if value is not None)
    scores_prompt = request.echo and request.logprobs is not None
    jobs = [
        replace(job, logprobs=request.logprobs, score_prompt=scores_prompt)
        for job in builder.build(request, ids, "prompt", max(limit, 1), copies=request.n)
    ]
    echoes = [""] * len(prompts)
    if request.echo:
        echoes = [p if isinstance(p, str) else builder.codec.decode(p, True) for p in prompts]
    choices = [
        _Choice(job, echoes[i // request.n], limit == 0, builder.codec.token_bytes)
        for i, job in enumerate(jobs)
    ]
    return Reply(request, jobs, choices, "text_completion")


class _Choice:
    def __init__(
        self, job: Job, echo: str, scores_only: bool, spell: Callable[[int], bytes]
    ) -> None:
        self.tokens = 0
        self._job = job
        self._echo = echo
        self._scores_only = scores_only  # the engine makes one token regardless; it is dropped
        self._spell = spell
        self._offset = 0
        self._parts: list[Json] = []

    def feed(self, event: TokenEvent) -> list[Json]:
        text, self._echo = self._echo, ""
        entries = []
        if event.prompt_scores is not None:
            for token, score in zip(self._job.prompt, (None, *event.prompt_scores), strict=True):
                entries.append(self._entry(token, score))
                self._offset = min(len(text), self._offset + len(entries[-1][0]))
            self._offset = len(text)
        if not self._scores_only:
            self.tokens += 1
            text += event.text
            entries += [self._entry(event.token_id, event.score)] if event.score else []
            self._offset += len(event.text)
        finish = "length" if self._scores_only else event.finish_reason
        self._parts.append({"text": text, "logprobs": entries, "finish_reason": finish})
        return [self._joined(self._parts[-1:])] if text or entries or finish else []

    def whole(self) -> Json:
        return self._joined(self._parts)

    def _entry(self, token: int, score: TokenScore | None) -> tuple[str, Any, Any, int]:
        name = token_name(self._spell(token))
        if score is None:
            return name, None, None, self._offset
        top: dict[str, float] = {}
        for other, logprob in (*score.top, (token, score.logprob)):
            top.setdefault(token_name(self._spell(other)), logprob)
        return name, score.logprob, top, self._offset

    def _joined(self, parts: list[Json]) -> Json:
        entries = [entry for part in parts for entry in part["logprobs"]]
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        columns = {name: [entry[i] for entry in entries] for i, name in enumerate(names)}
        return {
            "text": "".join(part["text"] for part in parts),
            "logprobs": None if self._job.logprobs is None else columns,
            "finish_reason": parts[-1]["finish_reason"],
        }
