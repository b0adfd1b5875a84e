"""The bodies of /v1/chat/completions and /v1/completions."""

from typing import Literal, Self, cast

from pydantic import Field, StrictInt, model_validator

from worker.api import (
    Conversation,
    GenerationRequest,
    Integer,
    List,
    Message,
    RequestError,
    RequestObject,
    SamplingFields,
)

_DEFAULT_TOKENS = 16


class StreamOptions(RequestObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(SamplingFields):
    checks_model = True
    n: Integer = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def order(self) -> GenerationRequest:
        raise NotImplementedError


class CompletionRequest(OpenAIRequest):
    prompt: str | List[StrictInt] | List[str] | List[List[StrictInt]]
    max_tokens: Integer | None = Field(None, ge=0, description="Default 16. 0 only scores.")
    max_completion_tokens: Integer | None = Field(None, ge=0)
    echo: bool = False
    logprobs: Integer | None = Field(None, ge=0, le=20)
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        given = self.prompt
        single = isinstance(given, str) or not given or isinstance(given[0], int)
        return cast(list[str | list[int]], [given] if single else given)

    @property
    def limit(self) -> int:
        limits = (self.max_completion_tokens, self.max_tokens, _DEFAULT_TOKENS)
        return next(value for value in limits if value is not None)

    def order(self) -> GenerationRequest:
        return GenerationRequest(
            self.prompts,
            "prompt",
            self,
            max(self.limit, 1),
            self.n,
            self.add_special_tokens,
            self.logprobs,
            self.echo,
        )


class ThinkingOptions(RequestObject):
    """The `thinking` object of DeepSeek's and Z.ai's chat APIs, which is also Anthropic's."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: Integer | None = Field(None, ge=0)


class ReasoningOptions(RequestObject):
    """The `reasoning` object of OpenRouter's chat API."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Integer | None = Field(None, ge=0)
    exclude: Literal[False] = False


class ChatRequest(OpenAIRequest, Conversation):
    messages: List[Message] = Field(min_length=1)
    max_tokens: Integer | None = Field(None, ge=1, description="Default: the rest of the context.")
    max_completion_tokens: Integer | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=20)
    thinking_budget: Integer | None = Field(
        None, ge=-1, description="Tokens after which a thought is closed. -1 for no limit."
    )
    thinking: ThinkingOptions | bool | None = None
    reasoning: ReasoningOptions | None = None

    @model_validator(mode="after")
    def _read_other_spellings(self) -> Self:
        if isinstance(self.thinking, bool):
            self._adopt("enable_thinking", self.thinking, "thinking")
        elif self.thinking:
            self._adopt("enable_thinking", self.thinking.type != "disabled", "thinking")
            self._adopt("thinking_budget", self.thinking.budget_tokens, "thinking")
        if self.reasoning:
            self._adopt("enable_thinking", self.reasoning.enabled, "reasoning")
            self._adopt("reasoning_effort", self.reasoning.effort, "reasoning")
            self._adopt("thinking_budget", self.reasoning.max_tokens, "reasoning")
        return self

    def _adopt(self, name: str, value: object, given_as: str) -> None:
        if value is None:
            return
        if getattr(self, name) not in (None, value):
            raise RequestError(f"it differs from {name}, which means the same", given_as)
        setattr(self, name, value)

    @model_validator(mode="after")
    def _needs_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("it needs logprobs to be true", "top_logprobs")
        return self

    def order(self) -> GenerationRequest:
        limit = self.max_completion_tokens or self.max_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        return GenerationRequest(
            [self],
            "messages",
            self,
            limit,
            self.n,
            logprobs=logprobs,
            parsed=True,
            thinking_tokens=None if self.thinking_budget == -1 else self.thinking_budget,
        )
