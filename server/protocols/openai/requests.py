"""The bodies of /v1/chat/completions and /v1/completions."""

from typing import Any, ClassVar, Literal

from pydantic import Field, StrictInt, model_validator

from worker.errors import RequestError
from worker.intake.request import Body, Integer, Message, SamplingFields


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(SamplingFields):
    # Fields of the API that cannot be honoured, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    model: str | None = None
    n: Integer = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name, harmless in cls.unsupported.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise RequestError("it is not supported by this server", name)
        if data.get("best_of") not in (None, 1, data.get("n")):
            raise RequestError("it is not supported by this server", "best_of")
        return data


class CompletionRequest(OpenAIRequest):
    unsupported: ClassVar = {"suffix": ("",), "use_beam_search": (False,)}

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: Integer | None = Field(None, ge=0, description="Default 16. 0 only scores.")
    max_completion_tokens: Integer | None = Field(None, ge=0)
    echo: bool = False
    logprobs: Integer | None = Field(None, ge=0, le=20)
    add_special_tokens: bool = True


class Function(Body):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class ChatRequest(OpenAIRequest):
    unsupported: ClassVar = {
        "audio": (),
        "modalities": (["text"],),
        "prediction": (),
        "functions": ([],),
        "function_call": ("none",),
        "web_search_options": (),
        "verbosity": ("medium",),
        "store": (False,),
        "echo": (False,),
        "use_beam_search": (False,),
    }

    messages: list[Message] = Field(min_length=1)
    max_tokens: Integer | None = Field(None, ge=1, description="Default: the rest of the context.")
    max_completion_tokens: Integer | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=20)
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
