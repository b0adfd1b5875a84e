"""A conversation, as a client sends it."""

import contextlib
import json
import re
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from worker.errors import RequestError
from worker.request_types.base import List, RequestBody, RequestObject
from worker.request_types.json_values import Json, require_sound

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MEDIA = {
    **dict.fromkeys(["image", "image_url", "input_image"], "An image"),
    **dict.fromkeys(["document", "file", "input_file"], "A file"),
    **dict.fromkeys(["audio", "audio_url", "input_audio"], "A recording"),
    **dict.fromkeys(["video", "video_url"], "A video"),
}
# Claude Code starts its system prompt with this line, and proxies pass it on. Its values change
# from one request to the next, so nothing after it could be served from the prefix cache. It ends
# with its last `key=value;`, because a proxy may join the next block to it without a line break.
_BILLING_LINE = re.compile(
    r"\Ax-anthropic-billing-header:(?:(?:[ \t]*[\w-]+=[^;\s]*;?)+|.*)\s*", re.IGNORECASE
)


def folded_role(role: object) -> object:
    """Return a standard role in lower case. Any other is a template's own, and keeps its case."""
    if isinstance(role, str) and role.lower() in _ROLES:
        return role.lower()
    return role


def without_billing_line(text: str) -> str:
    return _BILLING_LINE.sub("", text, count=1)


def with_media_as_notes(content: object) -> object:
    """Replace each image, file or recording among a tool result's parts with a line of text.

    An agent cannot take a result out of its history, so a refusal would fail every later turn.
    """
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        medium = _MEDIA.get(str(part.get("type"))) if isinstance(part, dict) else None
        if medium:
            note = f"[{medium} was left out here, because you can read only text.]"
            part = {"type": "text", "text": note}
        parts.append(part)
    return parts


def thinking_switches(thinks: bool) -> Json:
    """Return the template variables that turn reasoning on or off. Templates use either name."""
    return {"enable_thinking": thinks, "thinking": thinks}


class FunctionCall(RequestObject):
    name: str
    arguments: Any = Field(default_factory=dict, description="JSON text, or the object itself.")

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: object) -> object:
        """Chat templates expect the object. Text that is no sound JSON stays text."""
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(arguments.strip() or "{}")
                require_sound(value, 32)
                return value
        return arguments


class ToolCall(RequestObject):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(RequestObject):
    """One chat turn. Fields beyond these reach the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str = Field(pattern=r"^[A-Za-z_]+$")
    content: str | None = None
    tool_calls: List[ToolCall] = Field(default_factory=list)

    @classmethod
    def _settle(cls, data: Json) -> Json:
        if data.get("images"):  # Ollama's way to attach them
            raise ValueError("images are not supported")
        if "refusal" in data:
            data.setdefault("content", data["refusal"])
        if "role" in data:
            data["role"] = folded_role(data["role"])
        if data.get("role") == "tool" and "content" in data:
            data["content"] = with_media_as_notes(data["content"])
        return data

    @field_validator("content", mode="before", json_schema_input_type=str | list[Json])
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        texts = [p.get("text", p.get("refusal")) if isinstance(p, dict) else None for p in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError('only parts of the form {"type": "text", "text": ...} are supported')
        return "\n".join(map(str, texts))

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("a message needs content")
        return self


class Function(RequestObject):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = Field(False, exclude=True)  # the model is not shown it


class Tool(RequestObject):
    type: Literal["function"]
    function: Function


class Allowed(RequestObject):
    mode: Literal["auto", "required"] = "auto"
    tools: List[Tool]


class AllowedTools(RequestObject):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Conversation(RequestBody):
    """The fields that shape a chat prompt, on every route that takes one."""

    messages_field: ClassVar[str] = "messages"  # the name that errors give them

    messages: List[Message] | None = Field(None, min_length=1)
    tools: List[Tool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = Field(None, description="Default: unless continuing.")
    continue_final_message: bool = Field(False, description="The last turn goes on.")
    enable_thinking: bool | None = Field(None, description="For a template that has the switch.")
    reasoning_effort: str | None = Field(None, description="For a chat template that reads it.")
    verbosity: str | None = Field(None, description="For a chat template that reads it.")
    chat_template_kwargs: Json = Field(default_factory=dict)

    @field_validator("messages")
    @classmethod
    def _without_billing_line(cls, messages: list[Message] | None) -> list[Message] | None:
        kept = []
        for message in messages or ():
            if message.role in ("system", "developer") and message.content:
                text = without_billing_line(message.content)
                if not text:
                    continue
                message = message.model_copy(update={"content": text})
            kept.append(message)
        return kept or messages

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("add_generation_prompt cannot be true too", "continue_final_message")
        for name in ("tools", "continue_final_message"):
            if self.messages is None and getattr(self, name):
                raise RequestError("it needs messages", name)
        if self.messages is None and self.enable_thinking is not None:
            raise RequestError("it needs messages", "enable_thinking")
        return self

    @property
    def names_a_function(self) -> bool:
        return isinstance(self.tool_choice, Tool)

    def callable_functions(self) -> tuple[list[Function], bool]:
        """And whether one must be called. The prompt shows all tools whatever may be called."""
        choice, functions = self.tool_choice, {t.function.name: t.function for t in self.tools}
        if isinstance(choice, str):
            names, forced = list(functions) * (choice != "none"), choice == "required"
        else:
            some = (
                Allowed(mode="required", tools=[choice])
                if isinstance(choice, Tool)
                else choice.allowed_tools
            )
            names, forced = [tool.function.name for tool in some.tools], some.mode == "required"
        if (forced and not names) or not functions.keys() >= {*names}:
            raise RequestError("it needs a function that is among the tools", "tool_choice")
        return [functions[name] for name in dict.fromkeys(names)], forced

    @property
    def offered_tools(self) -> list[Json]:
        offered = [] if self.tool_choice == "none" else self.tools
        return [tool.model_dump(exclude_none=True) for tool in offered]

    @property
    def template_variables(self) -> Json:
        opens = not self.continue_final_message and self.add_generation_prompt is not False
        thinks = self.enable_thinking
        if thinks is None and self.reasoning_effort == "none":
            thinks = False
        return {
            "add_generation_prompt": opens,
            "continue_final_message": self.continue_final_message,
            **self.model_dump(include={"reasoning_effort", "verbosity"}, exclude_none=True),
            **({} if thinks is None else thinking_switches(thinks)),
            **self.chat_template_kwargs,
        }
