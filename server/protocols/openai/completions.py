"""/v1/completions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fastapi import APIRouter
from fastapi.responses import Response

from server.http.exchange import CurrentExchange, Exchange
from server.http.openapi import json_body
from server.protocols.openai.replies import Reply
from server.protocols.openai.requests import CompletionRequest
from streaming import TokenEvent, TokenScore
from worker.api import Json, token_name

router = APIRouter(tags=["openai"])

_EXAMPLE = {"prompt": "The capital of France is", "max_tokens": 16}


@router.post("/v1/completions", openapi_extra=json_body(CompletionRequest, _EXAMPLE))
async def completions(exchange: CurrentExchange) -> Response:
    return await (await exchange.prepare(CompletionRequest, _prepare)).send(exchange)


@dataclass(frozen=True)
class _Echo:
    text: str
    ids: list[int]
    offsets: list[int]


def _prepare(exchange: Exchange, request: CompletionRequest) -> Reply:
    client, prepared = exchange.client, exchange.start(request.order(), request.stream)
    choices = []
    for prompt, ids in zip(request.prompts, prepared.prompts, strict=True):
        echo = _Echo("", [], [])
        if request.echo:
            exchange.proceed()
            text = prompt if isinstance(prompt, str) else client.detokenize(ids, "prompt")
            echo = _Echo(
                text, ids, [] if request.logprobs is None else client.token_offsets(text, ids)
            )
        choices += [_Choice(request, echo, client.token_bytes) for _ in range(request.n)]
    return Reply(request, prepared, choices, "text_completion")


class _Choice:
    def __init__(
        self, request: CompletionRequest, echo: _Echo, spell: Callable[[int], bytes]
    ) -> None:
        self.tokens = 0
        self._request = request
        self._echo = echo
        self._generates = request.limit > 0  # the engine makes one token regardless
        self._spell = spell
        self._events: list[TokenEvent] = []

    def feed(self, event: TokenEvent) -> list[Json]:
        first = not self.tokens
        self.tokens += self._generates
        if not self._request.stream:
            self._events.append(event)
            return []
        shows = event.text or event.score or event.finish_reason or (first and self._echo.text)
        return [self._joined([event], first)] if shows else []

    def whole(self) -> Json:
        return self._joined(self._events, True)

    def _joined(self, events: list[TokenEvent], first: bool) -> Json:
        new = events if self._generates else []
        scored = self._request.logprobs is not None
        return {
            "text": self._echo.text * first + "".join(event.text for event in new),
            "logprobs": partial(self._columns, events[0].prompt_scores, new) if scored else None,
            "finish_reason": events[-1].finish_reason if self._generates else "length",
        }

    def _columns(self, of_prompt: tuple[TokenScore, ...] | None, new: list[TokenEvent]) -> Json:
        ids, scores = [event.token_id for event in new], [event.score for event in new]
        offsets = [len(self._echo.text) + event.offset for event in new]
        if of_prompt is not None:
            ids, offsets = self._echo.ids + ids, self._echo.offsets + offsets
            scores = [None, *of_prompt, *scores]
        return {
            "tokens": [token_name(self._spell(token)) for token in ids],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and partial(self._top, score) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: TokenScore) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token_id, score.logprob)):
            top.setdefault(token_name(self._spell(token)), logprob)
        return top
