"""This module serves /v1/completions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from fastapi import APIRouter
from fastapi.responses import Response

from server.http.context import CurrentContext, RequestContext
from server.http.openapi import json_body
from server.protocols.openai.choices import ChoicesEncoder
from server.protocols.openai.requests import CompletionRequest
from server.protocols.reply import send_reply
from streaming import TokenEvent, TokenScore
from worker.api import Json, token_name

router = APIRouter(tags=["openai"])

_EXAMPLE = {"prompt": "The capital of France is", "max_tokens": 16}


@router.post("/v1/completions", openapi_extra=json_body(CompletionRequest, _EXAMPLE))
async def completions(context: CurrentContext) -> Response:
    encoder = await context.prepare(CompletionRequest, _submit)
    return await send_reply(context, encoder)


@dataclass(frozen=True)
class _EchoedPrompt:
    """This is the prompt as a choice repeats it. It is empty unless the request sets `echo`."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)


def _submit(context: RequestContext, request: CompletionRequest) -> ChoicesEncoder:
    """Submit the request to the engine, and return the encoder for its reply."""
    prepared = context.submit(request.to_generation_request(), streamed=request.stream)
    token_bytes = context.engine_client.token_bytes
    choices = []
    for prompt, token_ids in zip(request.prompts, prepared.prompts, strict=True):
        echo = _echo_prompt(context, request, prompt, token_ids)
        for _ in range(request.n):
            choices.append(_CompletionChoiceBuilder(request, echo, token_bytes))
    return ChoicesEncoder(
        context, request, prepared, choices, id_prefix="cmpl", object_name="text_completion"
    )


def _echo_prompt(
    context: RequestContext,
    request: CompletionRequest,
    prompt: str | list[int],
    token_ids: list[int],
) -> _EchoedPrompt:
    if not request.echo:
        return _EchoedPrompt()
    context.raise_if_disconnected()
    client = context.engine_client
    text = prompt if isinstance(prompt, str) else client.detokenize(token_ids, "prompt")
    if request.logprobs is None:
        return _EchoedPrompt(text, token_ids)
    return _EchoedPrompt(text, token_ids, client.token_offsets(text, token_ids))


class _CompletionChoiceBuilder:
    """This class builds the text and the log-probabilities of one completion."""

    def __init__(
        self, request: CompletionRequest, echo: _EchoedPrompt, token_bytes: Callable[[int], bytes]
    ) -> None:
        self.num_tokens = 0
        self._request = request
        self._echo = echo
        # With `max_tokens: 0` the engine still generates one token, which the reply leaves out.
        self._only_scores_prompt = request.token_limit == 0
        self._token_bytes = token_bytes
        self._tokens: list[TokenEvent] = []

    def feed(self, token: TokenEvent) -> list[Json]:
        is_first = self.num_tokens == 0
        if not self._only_scores_prompt:
            self.num_tokens += 1
        if not self._request.stream:
            self._tokens.append(token)
            return []
        prefix = self._echo.text if is_first else ""
        if prefix or token.text or token.score or token.finish_reason:
            return [self._build_choice(prefix, [token])]
        return []

    def final_choice(self) -> Json:
        return self._build_choice(self._echo.text, self._tokens)

    def _build_choice(self, prefix: str, tokens: list[TokenEvent]) -> Json:
        """Return a choice whose text is `prefix`, followed by these tokens."""
        prompt_scores = tokens[0].prompt_scores
        finish_reason = tokens[-1].finish_reason
        if self._only_scores_prompt:
            tokens = []
            finish_reason = "length"
        logprobs = None
        if self._request.logprobs is not None:
            logprobs = partial(self._build_logprobs, prompt_scores, tokens)
        return {
            "text": prefix + "".join(token.text for token in tokens),
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }

    def _build_logprobs(
        self, prompt_scores: tuple[TokenScore, ...] | None, tokens: list[TokenEvent]
    ) -> Json:
        """Return the `logprobs` object, which has four lists with one entry for each token."""
        token_ids: list[int] = []
        text_offsets: list[int] = []
        scores: list[TokenScore | None] = []
        if prompt_scores is not None:
            token_ids += self._echo.token_ids
            text_offsets += self._echo.text_offsets
            scores += [None, *prompt_scores]  # Nothing predicts the prompt's first token.
        for token in tokens:
            token_ids.append(token.token_id)
            text_offsets.append(len(self._echo.text) + token.offset)
            scores.append(token.score)

        token_logprobs: list[float | None] = []
        top_logprobs: list[Callable[[], dict[str, float]] | None] = []
        for score in scores:
            if score is None:
                token_logprobs.append(None)
                top_logprobs.append(None)
            else:
                token_logprobs.append(score.logprob)
                top_logprobs.append(partial(self._top_logprobs, score))
        return {
            "tokens": [self._token_name(token_id) for token_id in token_ids],
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": text_offsets,
        }

    def _top_logprobs(self, score: TokenScore) -> dict[str, float]:
        """Return the alternatives and the chosen token by name. Of equal names, the first wins."""
        logprobs: dict[str, float] = {}
        for token_id, logprob in (*score.top, (score.token_id, score.logprob)):
            logprobs.setdefault(self._token_name(token_id), logprob)
        return logprobs

    def _token_name(self, token_id: int) -> str:
        return token_name(self._token_bytes(token_id))
