"""This module defines the bodies of /v1/chat/completions and /v1/completions."""

from typing import Literal, Self, cast

from pydantic import Field, StrictInt, model_validator

from worker.api import (
    Conversation,
    GenerationRequest,
    Infill,
    Integer,
    List,
    Message,
    RequestError,
    RequestObject,
    SamplingFields,
)

_DEFAULT_COMPLETION_TOKENS = 16
_UNLIMITED_THINKING_BUDGET = -1


class StreamOptions(RequestObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


# Chat completions and completions share these fields.
class OpenAIRequest(SamplingFields):
    checks_model_name = True
    n: Integer = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class CompletionRequest(OpenAIRequest):
    prompt: str | List[StrictInt] | List[str] | List[List[StrictInt]]
    max_tokens: Integer | None = Field(None, ge=0, description="Default 16. 0 only scores.")
    max_completion_tokens: Integer | None = Field(None, ge=0)
    echo: bool = False
    logprobs: Integer | None = Field(None, ge=0, le=20)
    add_special_tokens: bool = True
    suffix: str = Field("", description="Text after the gap to fill. It needs a model for code.")

    @property
    def prompts(self) -> list[str | list[int]]:
        """Return `prompt` as a list of prompts, each of them text or token ids."""
        prompt = self.prompt
        is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return cast(list[str | list[int]], [prompt] if is_single else prompt)

    @property
    def token_limit(self) -> int:
        """Return the most tokens to generate. Zero means that the prompt is only scored."""
        if self.max_completion_tokens is not None:
            return self.max_completion_tokens
        if self.max_tokens is not None:
            return self.max_tokens
        return _DEFAULT_COMPLETION_TOKENS

    def _gaps(self) -> list[Infill]:
        if self.echo:
            raise RequestError("it cannot be combined with echo", "suffix")
        gaps = []
        for prompt in self.prompts:
            if not isinstance(prompt, str):
                raise RequestError("it needs a prompt that is text", "suffix")
            gaps.append(Infill(prompt, self.suffix))
        return gaps

    def to_generation_request(self) -> GenerationRequest:
        return GenerationRequest(
            prompts=self._gaps() if self.suffix else self.prompts,
            prompt_field="prompt",
            sampling_fields=self,
            max_tokens=max(self.token_limit, 1),  # The engine always generates a token.
            n=self.n,
            add_special_tokens=self.add_special_tokens,
            logprobs=self.logprobs,
            echo=self.echo,
        )


class ThinkingOptions(RequestObject):
    """This is the `thinking` object of DeepSeek's, Z.ai's and Anthropic's chat APIs."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: Integer | None = Field(None, ge=0)


class ReasoningOptions(RequestObject):
    """This is the `reasoning` object of OpenRouter's chat API."""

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
    def _merge_reasoning_aliases(self) -> Self:
        """Copy what other providers' `thinking` and `reasoning` objects say into our own fields."""
        if isinstance(self.thinking, bool):
            self._set_from_alias("enable_thinking", self.thinking, "thinking")
        elif self.thinking:
            self._set_from_alias("enable_thinking", self.thinking.type != "disabled", "thinking")
            self._set_from_alias("thinking_budget", self.thinking.budget_tokens, "thinking")
        if self.reasoning:
            self._set_from_alias("enable_thinking", self.reasoning.enabled, "reasoning")
            self._set_from_alias("reasoning_effort", self.reasoning.effort, "reasoning")
            self._set_from_alias("thinking_budget", self.reasoning.max_tokens, "reasoning")
        return self

    def _set_from_alias(self, field: str, value: object, alias: str) -> None:
        """Set a field to the value that was given in `alias`, and raise if the two disagree."""
        if value is None:
            return
        if getattr(self, field) not in (None, value):
            raise RequestError(f"it conflicts with its alias {field}", alias)
        setattr(self, field, value)

    @model_validator(mode="after")
    def _check_top_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("it needs logprobs to be true", "top_logprobs")
        return self

    def to_generation_request(self) -> GenerationRequest:
        thinking_budget = self.thinking_budget
        if thinking_budget == _UNLIMITED_THINKING_BUDGET:
            thinking_budget = None
        return GenerationRequest(
            prompts=[self],
            prompt_field="messages",
            sampling_fields=self,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            parse_reply=True,
            reasoning_budget=thinking_budget,
        )
