"""These types hold a conversation as a client sends it: its messages, tools and chat options."""

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from worker.errors import RequestError
from worker.request_types.base import List, RequestBody, RequestObject
from worker.request_types.json_values import Json, require_safe_json

SYSTEM_ROLES = ("system", "developer")
_STANDARD_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
# In a message's content, this Unicode noncharacter stands for an image, on a line of its own.
IMAGE_MARKER = "\ufdd2"
_IMAGE_TYPES = ("image", "image_url", "input_image")
_MAX_ARGUMENTS_DEPTH = 32  # The arguments of a tool call stay text if they nest deeper than this.

# A note that replaces a content part of one of these types starts with these words.
_MEDIA_DESCRIPTIONS = {
    **dict.fromkeys(_IMAGE_TYPES, "An image"),
    **dict.fromkeys(["document", "file", "input_file"], "A file"),
    **dict.fromkeys(["audio", "audio_url", "input_audio"], "A recording"),
    **dict.fromkeys(["video", "video_url"], "A video"),
}
# Claude Code starts its system prompt with this line, and proxies pass it on. Its values change
# from one request to the next, so nothing after it could be served from the prefix cache.
_BILLING_LINE = re.compile(
    r"""
    \A x-anthropic-billing-header:
    (?:
        # It ends with its last `key=value;`, because a proxy may join the next block to it
        # without a line break.
        (?: [ \t]* [\w-]+ = [^;\s]* ;? )+
        # If it has no such pairs, it ends with the line.
        | .*
    )
    \s*
    """,
    re.IGNORECASE | re.VERBOSE,
)


def normalize_role(role: object) -> object:
    """Return a standard role in lower case. Any other is a template's own, and keeps its case."""
    if isinstance(role, str) and role.lower() in _STANDARD_ROLES:
        return role.lower()
    return role


def without_billing_line(text: str) -> str:
    """Return a system prompt without the billing header that Claude Code puts at its start."""
    return _BILLING_LINE.sub("", text, count=1)


def image_url_of(content_part: object) -> str | None:
    """Return the URL of an image in any protocol's form, or None for any other part."""
    if not isinstance(content_part, dict) or content_part.get("type") not in _IMAGE_TYPES:
        return None
    match content_part:
        case {"image_url": str(url)} | {"image_url": {"url": str(url)}}:
            return url
        case {"source": {"type": "url", "url": str(url)}}:
            return url
        case {"source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
    return None


def media_note(description: str = "An image") -> str:
    return f"[{description} was left out here, because you can read only text.]"


def replace_media_with_notes(content: object) -> object:
    """Replace each file or recording among a tool result's parts with a line of text.

    An agent cannot take a result out of its history, so a refusal would fail every later turn.
    An image gets such a note later, if the model cannot see it.
    """
    if not isinstance(content, list):
        return content
    return list(map(_replace_media_part, content))


def _replace_media_part(content_part: object) -> object:
    if not isinstance(content_part, dict):
        return content_part
    description = _MEDIA_DESCRIPTIONS.get(str(content_part.get("type")))
    if description is None or image_url_of(content_part):
        return content_part
    return {"type": "text", "text": media_note(description)}


class FunctionCall(RequestObject):
    """A function call has the name of the function and its arguments."""

    name: str
    arguments: Any = Field(default_factory=dict, description="JSON text, or the object itself.")

    @field_validator("arguments")
    @classmethod
    def _parse_arguments(cls, arguments: object) -> object:
        """Parse JSON text, because chat templates expect an object. Invalid text stays text."""
        if not isinstance(arguments, str):
            return arguments
        try:
            parsed_arguments = json.loads(arguments.strip() or "{}")
            require_safe_json(parsed_arguments, _MAX_ARGUMENTS_DEPTH)
        except (ValueError, RecursionError):
            return arguments
        return parsed_arguments


class ToolCall(RequestObject):
    """The assistant made this tool call in an earlier message."""

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(RequestObject):
    """A message is one turn of a chat. Any further fields reach the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str = Field(pattern=r"^[A-Za-z_]+$")
    content: str | None = None
    tool_calls: List[ToolCall] = Field(default_factory=list)
    # These are taken out of the content, which has an IMAGE_MARKER for each.
    image_urls: SkipJsonSchema[list[str]] = Field(default_factory=list, exclude=True)

    @classmethod
    def _normalize_raw_fields(cls, data: Json) -> Json:
        if data.get("images"):  # Ollama's clients attach images in this field.
            raise ValueError("send images as parts of the content, of the type image_url")
        if "refusal" in data:
            data.setdefault("content", data["refusal"])
        if "role" in data:
            data["role"] = normalize_role(data["role"])
        if data.get("role") == "tool" and "content" in data:
            data["content"] = replace_media_with_notes(data["content"])
        parts = data["content"] if isinstance(data.get("content"), list) else []
        data["image_urls"] = [url for url in map(image_url_of, parts) if url]
        return data

    @field_validator("content", mode="before", json_schema_input_type=str | list[Json])
    @classmethod
    def _join_content_parts(cls, content: object) -> object:
        """Join a list of parts into one string, with a line break between parts."""
        if not isinstance(content, list):
            return content
        texts = []
        for content_part in content:
            text = None
            if image_url_of(content_part):
                text = IMAGE_MARKER
            elif isinstance(content_part, dict):
                text = content_part.get("text", content_part.get("refusal"))
            if not isinstance(text, str):
                raise ValueError(
                    'only parts of the form {"type": "text", "text": ...} and '
                    '{"type": "image_url", "image_url": {"url": ...}} are supported'
                )
            texts.append(text)
        return "\n".join(texts)

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("a message needs content")
        return self


class Function(RequestObject):
    """The model may call this function. `parameters` is the JSON schema of its arguments."""

    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = Field(False, exclude=True)  # It is excluded so that the prompt does not show it.


class Tool(RequestObject):
    """A tool is a function that the client offers to the model."""

    type: Literal["function"]
    function: Function


class Allowed(RequestObject):
    """The model may call only these tools. It must call one if `mode` is `required`."""

    mode: Literal["auto", "required"] = "auto"
    tools: List[Tool]


class AllowedTools(RequestObject):
    """This form of `tool_choice` restricts the model to some of the request's tools."""

    type: Literal["allowed_tools"]
    allowed_tools: Allowed


@dataclass(frozen=True)
class ResolvedToolChoice:
    """This is what `tool_choice` means, in whichever form it was given."""

    functions: list[Function]  # The model may call these.
    call_required: bool


class Conversation(RequestBody):
    """These fields shape a chat prompt, on every route that takes one."""

    # An error about the messages names this field, since some protocols have another name for it.
    messages_field: ClassVar[str] = "messages"

    messages: List[Message] | None = Field(None, min_length=1)
    tools: List[Tool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = Field(
        None, description="The default is true, unless continue_final_message is set."
    )
    continue_final_message: bool = Field(
        False, description="Continue the last message, and do not start a new one."
    )
    enable_thinking: bool | None = Field(
        None, description="Turn reasoning on or off, if the chat template has such a switch."
    )
    reasoning_effort: str | None = Field(None, description="This is passed to the chat template.")
    verbosity: str | None = Field(None, description="This is passed to the chat template.")
    chat_template_kwargs: Json = Field(default_factory=dict)

    @field_validator("messages")
    @classmethod
    def _remove_billing_lines(cls, messages: list[Message] | None) -> list[Message] | None:
        """Strip the billing line from system messages, and drop one that held nothing else."""
        kept_messages = []
        for message in messages or ():
            if message.role in SYSTEM_ROLES and message.content:
                content = without_billing_line(message.content)
                if not content:
                    continue
                message = message.model_copy(update={"content": content})
            kept_messages.append(message)
        return kept_messages or messages  # A conversation must keep at least one message.

    @model_validator(mode="after")
    def _check_chat_options(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("add_generation_prompt cannot be true too", "continue_final_message")
        if self.messages is not None:
            return self
        if self.tools:
            raise RequestError("it needs messages", "tools")
        if self.continue_final_message:
            raise RequestError("it needs messages", "continue_final_message")
        if self.enable_thinking is not None:
            raise RequestError("it needs messages", "enable_thinking")
        return self

    @property
    def image_urls(self) -> list[str]:
        return [url for message in self.messages or () for url in message.image_urls]

    @property
    def tool_image_indices(self) -> list[int]:
        """Return the indices in `image_urls` of the images that are in tools' results."""
        roles = [message.role for message in self.messages or () for _ in message.image_urls]
        return [index for index, role in enumerate(roles) if role == "tool"]

    def without_images(self, notes_by_index: dict[int, str]) -> Self:
        """Return a copy in which notes stand in place of some of `image_urls`."""
        indices = itertools.count()
        messages = []
        for message in self.messages or ():
            content, *texts = (message.content or "").split(IMAGE_MARKER, len(message.image_urls))
            kept_urls = []
            for url, text in zip(message.image_urls, texts, strict=False):
                note = notes_by_index.get(next(indices))
                content += (note or IMAGE_MARKER) + text
                if note is None:
                    kept_urls.append(url)
            if kept_urls != message.image_urls:
                message = message.model_copy(update={"content": content, "image_urls": kept_urls})
            messages.append(message)
        return self.model_copy(update={"messages": messages})

    def without_tool_images(self) -> Self:
        return self.without_images(dict.fromkeys(self.tool_image_indices, media_note()))

    @property
    def has_named_tool_choice(self) -> bool:
        """Return True if `tool_choice` names the one function that must be called."""
        return isinstance(self.tool_choice, Tool)

    def resolve_tool_choice(self) -> ResolvedToolChoice:
        """Return the functions that the model may call, and whether it must call one."""
        functions_by_name = {tool.function.name: tool.function for tool in self.tools}
        tool_choice = self.tool_choice
        if isinstance(tool_choice, Tool):
            names = [tool_choice.function.name]
            call_required = True
        elif isinstance(tool_choice, AllowedTools):
            names = [tool.function.name for tool in tool_choice.allowed_tools.tools]
            call_required = tool_choice.allowed_tools.mode == "required"
        elif tool_choice == "none":
            names = []
            call_required = False
        else:
            names = list(functions_by_name)
            call_required = tool_choice == "required"

        unknown_names = set(names) - functions_by_name.keys()
        if unknown_names or (call_required and not names):
            raise RequestError("it needs a function that is among the tools", "tool_choice")
        functions = [functions_by_name[name] for name in dict.fromkeys(names)]
        return ResolvedToolChoice(functions, call_required)

    @property
    def offered_tools(self) -> list[Json]:
        """Return the tools that the prompt shows: all of them, unless `tool_choice` is "none"."""
        if self.tool_choice == "none":
            return []
        return [tool.model_dump(exclude_none=True) for tool in self.tools]

    @property
    def template_variables(self) -> Json:
        """Return the variables for the chat template, other than the messages and the tools."""
        starts_reply = not self.continue_final_message and self.add_generation_prompt is not False
        variables: Json = {
            "add_generation_prompt": starts_reply,
            "continue_final_message": self.continue_final_message,
        }
        variables |= self.model_dump(include={"reasoning_effort", "verbosity"}, exclude_none=True)

        enable_thinking = self.enable_thinking
        if enable_thinking is None and self.reasoning_effort == "none":
            enable_thinking = False
        if enable_thinking is not None:  # Templates use either name for the switch.
            variables["enable_thinking"] = enable_thinking
            variables["thinking"] = enable_thinking
        return variables | self.chat_template_kwargs
