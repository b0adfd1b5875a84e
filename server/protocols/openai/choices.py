"""Chat completions and completions share one reply format: a list of choices, and the usage."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

from server.http.context import RequestContext
from server.http.errors import openai_error
from server.protocols.openai.requests import OpenAIRequest
from server.protocols.reply import ReplyEncoder
from streaming import TokenEvent
from worker.api import Json, PreparedRequest


class ChoiceBuilder(Protocol):
    """A choice builder turns the tokens of one sequence into one entry of `choices`.

    What it returns goes through `encode_json`, so a bulky part may be given as a function.
    """

    num_tokens: int  # This many tokens have been generated so far.

    def feed(self, token: TokenEvent) -> list[Json]:
        """Add a token. Return the choice of each chunk that a stream sends for it."""

    def final_choice(self) -> Json:
        """Return the choice of an unstreamed reply, after the last token."""


class ChoicesEncoder(ReplyEncoder):
    """This encoder wraps the choices of a request's sequences in OpenAI's envelope."""

    stream_terminator = b"data: [DONE]\n\n"

    def __init__(
        self,
        context: RequestContext,
        request: OpenAIRequest,
        prepared: PreparedRequest,
        choices: Sequence[ChoiceBuilder],
        *,
        id_prefix: str,
        object_name: str,
    ) -> None:
        """`choices` has `request.n` builders for the first prompt, then for the next, and so on."""
        super().__init__(streamed=request.stream)
        self._request = request
        self._choices = choices
        self._prompt_tokens = sum(map(len, prepared.prompts))
        self._cached_tokens = 0
        self._envelope = {
            "id": f"{id_prefix}-{context.response_id}",
            "object": object_name,
            "created": int(time.time()),
            "model": context.model_name,
        }

    def add_token(self, index: int, token: TokenEvent) -> None:
        self._feed_choice(index, token)

    def response_body(self) -> Json:
        choices = [partial(self._final_choice, index) for index in range(len(self._choices))]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def token_events(self, index: int, token: TokenEvent) -> Iterator[Json]:
        options = self._request.stream_options
        for choice in self._feed_choice(index, token):
            chunk: Json = {**self._envelope, "choices": [{"index": index, **choice}]}
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            yield chunk

    def end_events(self) -> Iterator[Json]:
        if self._request.stream_options.include_usage:
            yield {**self._envelope, "choices": [], "usage": self._usage()}

    def error_events(self, error: Exception) -> Iterator[Json]:
        yield openai_error(error)

    def _feed_choice(self, index: int, token: TokenEvent) -> list[Json]:
        # A prompt counts once in the usage, however many choices are generated from it.
        if token.usage and index % self._request.n == 0:
            self._cached_tokens += token.usage.cached_tokens
        return self._choices[index].feed(token)

    def _final_choice(self, index: int) -> Json:
        return {"index": index, **self._choices[index].final_choice()}

    def _usage(self) -> Json:
        completion_tokens = sum(choice.num_tokens for choice in self._choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
