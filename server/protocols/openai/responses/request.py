"""This module defines the body of /v1/responses, and converts it to a conversation."""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from server.protocols.content import ContentPart, chat_content
from server.protocols.openai.responses.custom_tools import custom_input_as_arguments
from server.protocols.openai.responses.tools import (
    ToolChoice,
    ToolList,
    qualified_name,
    to_chat_tools,
)
from worker.api import (
    Conversation,
    GenerationRequest,
    Integer,
    Json,
    List,
    RequestError,
    RequestObject,
    SamplingFields,
    normalize_role,
    replace_media_with_notes,
    require_type_in,
)

_STORES_NOTHING = "this server stores nothing: send the whole conversation as input"
_TEXT_TYPES = ("input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text")
_TOOL_CALL_TYPES = ("function_call", "custom_tool_call")
_TOOL_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
_ITEM_TYPES = ("message", *_TOOL_CALL_TYPES, *_TOOL_OUTPUT_TYPES, "reasoning")


def _string_as_parts(value: object) -> object:
    if isinstance(value, str):
        return [{"text": value}]
    return value


def _string_as_items(value: object) -> object:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    return value


def _reject_item_reference(item: object) -> object:
    """Reject an item that only names an earlier one. Such an item may leave out its `type`."""
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise ValueError(
            "an 'item_reference' cannot be looked up, because this server stores nothing: "
            "set store: false in the client, which then sends each item whole"
        )
    return item


class TextPart(ContentPart):
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))


TextParts = Annotated[
    List[Annotated[TextPart, require_type_in("a part", *_TEXT_TYPES, "input_image")]],
    BeforeValidator(_string_as_parts, json_schema_input_type=str | list[TextPart]),
]
Role = Annotated[
    Literal["user", "assistant", "system", "developer"], BeforeValidator(normalize_role)
]


# An item is a message, a piece of reasoning, a tool call, or a tool's output. This class has the
# fields of all four, and `type` says which of them apply.
class Item(RequestObject):
    type: str = "message"
    role: Role | None = None
    content: TextParts = Field(default_factory=list)
    summary: TextParts = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = "{}"
    input: str = ""  # A call of a custom tool has this in place of `arguments`.
    output: Annotated[
        TextParts,
        BeforeValidator(replace_media_with_notes, json_schema_input_type=str | list[Json]),
    ] = Field(default_factory=list)

    def to_chat_tool_call(self) -> Json:
        arguments: str | Json = self.arguments
        if self.type == "custom_tool_call":
            arguments = custom_input_as_arguments(self.input)
        function = {"name": qualified_name(self.namespace, self.name), "arguments": arguments}
        return {"id": self.call_id, "function": function}


class _InputConversation(Conversation):
    """This conversation's errors name the field `input`, which is what the client sent."""

    messages_field = "input"


class ResponsesReasoning(RequestObject):
    effort: str | None = None


class TextOptions(RequestObject):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: str | None = None


class ResponsesRequest(SamplingFields):
    checks_model_name = True
    ignored_fields = frozenset(
        {
            "truncation",
            "max_tool_calls",
            "client_metadata",
            "access_programs",
            # These only configure features that are themselves refused.
            "background_options",
            "storage_routing",
            "image",
        }
    )
    refused_fields: ClassVar[dict[str, str]] = {
        "previous_response_id": _STORES_NOTHING,
        "conversation": _STORES_NOTHING,
        "prompt": _STORES_NOTHING,
        "background": _STORES_NOTHING,
        "context_management": "it is not supported here",
    }

    input: Annotated[
        List[
            Annotated[
                Item,
                require_type_in("an item", *_ITEM_TYPES),
                BeforeValidator(_reject_item_reference),
            ]
        ],
        BeforeValidator(_string_as_items, json_schema_input_type=str | list[Item]),
    ] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: Integer | None = Field(None, ge=1)
    tools: ToolList = Field(default_factory=list)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[ToolChoice, require_type_in("a choice", "function", "custom", "allowed_tools")]
    ) = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: ResponsesReasoning = Field(default_factory=ResponsesReasoning)
    enable_thinking: bool | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    include: List[str] = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)
    stream: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    @classmethod
    def _normalize_raw_fields(cls, data: Json) -> Json:
        """Treat `text.format` as the `response_format` of the other routes."""
        text_options = data.get("text")
        if isinstance(text_options, dict) and text_options.get("format"):
            data.setdefault("response_format", text_options["format"])
        return super()._normalize_raw_fields(data)

    def to_generation_request(self) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("log-probabilities are on /v1/chat/completions", "include")
        conversation = _InputConversation.parse(
            {
                "messages": self._chat_messages(),
                "tools": to_chat_tools(self.tools),
                "tool_choice": self._chat_tool_choice(),
                "parallel_tool_calls": self.parallel_tool_calls,
                "reasoning_effort": self.reasoning.effort,
                "enable_thinking": self.enable_thinking,
                "verbosity": self.text.verbosity,
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )
        return GenerationRequest(
            prompts=[conversation],
            prompt_field="input",
            sampling_fields=self,
            max_tokens=self.max_output_tokens,
            parse_reply=True,
        )

    def _chat_tool_choice(self) -> str | Json:
        if isinstance(self.tool_choice, str):
            return self.tool_choice
        return self.tool_choice.to_chat_tool_choice()

    def _chat_messages(self) -> list[Json]:
        """Return the instructions and the items as the messages of a chat completion.

        The reasoning, text and tool calls of one reply are separate items, which become one
        assistant message.
        """
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})

        for index, item in enumerate(self.input):
            if item.type in _TOOL_CALL_TYPES:
                message = _assistant_message(messages)
                message.setdefault("tool_calls", []).append(item.to_chat_tool_call())
            elif item.type in _TOOL_OUTPUT_TYPES:
                output = chat_content(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            elif item.type == "reasoning":
                if reasoning := chat_content(item.content or item.summary):
                    # Reasoning begins a reply, so it never joins a message that has anything.
                    fields = ("reasoning_content", "content", "tool_calls")
                    message = _assistant_message(messages, without=fields)
                    message["reasoning_content"] = reasoning
            elif item.role == "assistant":
                message = _assistant_message(messages, without=("content",))
                message["content"] = chat_content(item.content)
            elif item.role:
                messages.append({"role": item.role, "content": chat_content(item.content)})
            else:
                raise RequestError("a message needs a role", f"input.{index}")
        return messages


def _assistant_message(messages: list[Json], without: tuple[str, ...] = ()) -> Json:
    """Return the last message if it is the assistant's and has none of the fields in `without`.

    Otherwise, append a new assistant message and return that.
    """
    if messages:
        last = messages[-1]
        if last["role"] == "assistant" and last.keys().isdisjoint(without):
            return last
    messages.append({"role": "assistant"})
    return messages[-1]
