"""What a client may ask for, and how it is validated."""

import contextlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from worker.errors import RequestError, first_problem


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_not_bool)]
Number = Annotated[float, BeforeValidator(_not_bool), Field(allow_inf_nan=False)]
Strings = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]


class Body(BaseModel):
    """A JSON object in which `null` means the default, and unknown fields are ignored."""

    model_config = ConfigDict(protected_namespaces=(), populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate a request body, or raise a RequestError that names the field."""
        if not isinstance(data, dict):
            raise RequestError("The request body must be a JSON object.")
        for key, value in data.items():
            if not _is_unicode([key, value]):
                raise RequestError("text is not valid Unicode", ascii(key).strip("'"))
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            field, message = first_problem(error)
            raise RequestError(message, field or None) from None


def nests_within(value: object, depth: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(depth):
        items = (i for node in level for i in (node.values() if isinstance(node, dict) else node))
        level = [item for item in items if isinstance(item, dict | list)]
    return not level


def _is_unicode(value: object) -> bool:
    """JSON can spell half a surrogate pair, which no tokenizer accepts."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            stack += [*item, *item.values()]
        elif isinstance(item, list):
            stack += item
        elif isinstance(item, str) and not item.isascii():
            try:
                item.encode()
            except UnicodeEncodeError:
                return False
    return True


class FunctionCall(Body):
    name: str
    arguments: Any = Field(default_factory=dict, description="JSON text, or the object itself.")

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: object) -> object:
        """Chat templates expect the object. Text that is no sound JSON stays text."""
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(arguments)
                return value if _is_unicode(value) and nests_within(value, 32) else arguments
        return arguments


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    """One chat turn. Fields beyond these reach the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str = Field(pattern=r"^[A-Za-z_]+$")
    content: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError('only parts of the form {"type": "text", "text": ...} are supported')
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("a message needs content")
        return self


class JsonSchema(Body):
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _needs_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("type json_schema needs a json_schema object")
        return self


class SamplingFields(Body):
    """The fields that every generating route shares."""

    temperature: Number | None = Field(None, ge=0, le=100, description="0 is greedy. Default 1.")
    top_p: Number | None = Field(None, ge=0, le=1, description="Default 1.")
    top_k: Integer | None = Field(None, ge=-1, description="0 or -1 for no limit.")
    min_p: Number | None = Field(None, ge=0, le=1)
    repetition_penalty: Number | None = Field(None, ge=0.01, le=100)
    presence_penalty: Number = Field(0, ge=-2, le=2)
    frequency_penalty: Number = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[Number, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Strings = Field(default_factory=list)
    stop_token_ids: list[Integer] = Field(default_factory=list)
    ignore_eos: bool = False
    min_tokens: Integer = Field(0, ge=0, description="Tokens before which nothing stops.")
    response_format: ResponseFormat | None = None
    regex: str | None = Field(None, description="The whole output matches this expression.")
    choice: list[str] | None = Field(None, min_length=1, description="The output is one of these.")


class GenerateRequest(SamplingFields):
    """The body of /generate_stream. Give one of `prompt`, `input_ids` and `messages`."""

    prompt: str | None = Field(None, description="Raw text: control tokens are control tokens.")
    input_ids: list[Integer] | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_new_tokens: Integer = Field(
        256, ge=1, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    logprobs: Integer | None = Field(
        None, ge=0, le=20, description="Score each token, with this many alternatives."
    )

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        if sum(x is not None for x in (self.prompt, self.input_ids, self.messages)) != 1:
            raise ValueError("Give exactly one of prompt, input_ids and messages.")
        return self
