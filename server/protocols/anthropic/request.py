"""This module defines the body of /v1/messages, and converts it to a conversation."""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from server.protocols.content import ContentPart, chat_content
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

_CONTENT_BLOCK_TYPES = ("text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result")
_RUNS_NO_TOOLS = "this server runs no tools itself"


def _string_as_blocks(value: object) -> object:
    if isinstance(value, str):
        return [{"text": value}]
    return value


def _tool_result_as_text_blocks(content: object) -> object:
    """Return the content of a tool result with every block turned into text or an image."""
    if not isinstance(content, list):
        return content
    blocks = []
    for block in content:
        blocks.extend(_unpack_block(block))
    return replace_media_with_notes(blocks)


def _unpack_block(block: object) -> list[object]:
    """Return the blocks that a search result or a text document holds, or else the block itself."""
    match block:
        case {"type": "search_result", "title": title, "source": source, "content": [*blocks]}:
            return [{"text": f"{title} ({source})"}, *blocks]
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return [{"text": text}]
        case {"type": "document", "source": {"type": "content", "content": str(text)}}:
            return [{"text": text}]
        case {"type": "document", "source": {"type": "content", "content": [*blocks]}}:
            return blocks
    return [block]


class TextBlock(ContentPart):
    type: str = "text"
    # A `tool_reference` block names a tool that the client's tool search has found. Its name is
    # text enough, because the model is shown every tool from the start.
    text: str = Field("", validation_alias=AliasChoices("text", "tool_name"))


TextBlocks = Annotated[
    List[Annotated[TextBlock, require_type_in("a block", "text", "tool_reference", "image")]],
    BeforeValidator(_string_as_blocks, json_schema_input_type=str | list[TextBlock]),
]


# This class has the fields of every type of content block, and `type` says which of them apply.
class ContentBlock(TextBlock):
    thinking: str = ""
    # A `tool_use` block has the next three fields.
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    # A `tool_result` block has the rest.
    tool_use_id: str = ""
    content: Annotated[
        TextBlocks,
        BeforeValidator(_tool_result_as_text_blocks, json_schema_input_type=str | list[Json]),
    ] = Field(default_factory=list)
    is_error: bool = False
    status: str = ""  # The status "failed" means the same as `is_error`.

    def to_chat_tool_call(self) -> Json:
        """Return a `tool_use` block as the tool call of a chat completion."""
        return {"id": self.id, "function": {"name": self.name, "arguments": self.input}}

    def to_chat_tool_message(self) -> Json:
        """Return a `tool_result` block as the tool message of a chat completion."""
        content = chat_content(self.content)
        if self.is_error or self.status == "failed":
            label = {"type": "text", "text": "Error:"}
            content = f"Error: {content}" if isinstance(content, str) else [label, *content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class InputMessage(RequestObject):
    role: Annotated[Literal["user", "assistant", "system"], BeforeValidator(normalize_role)]
    clear_at: Literal["never", "next_user_message"] = "never"
    content: Annotated[
        List[Annotated[ContentBlock, require_type_in("a block", *_CONTENT_BLOCK_TYPES)]],
        BeforeValidator(_string_as_blocks, json_schema_input_type=str | list[ContentBlock]),
    ]

    def to_chat_messages(self) -> list[Json]:
        """Return one chat message for each tool result, and then one for the other blocks."""
        tool_uses = self._blocks_of_type("tool_use")
        tool_results = self._blocks_of_type("tool_result")
        misplaced_blocks = tool_results if self.role == "assistant" else tool_uses
        if misplaced_blocks:
            raise RequestError(
                "tool_use is the assistant's, and tool_result the user's", "messages"
            )
        if self.clear_at != "never" and self.role != "system":
            raise RequestError("only a system message takes clear_at", "messages")

        messages = [block.to_chat_tool_message() for block in tool_results]
        text_blocks = [block for block in self.content if block.type in ("text", "image")]
        if text_blocks or not tool_results:
            reasoning = "".join(block.thinking for block in self._blocks_of_type("thinking"))
            messages.append(
                {
                    "role": self.role,
                    "content": chat_content(text_blocks),
                    "tool_calls": [block.to_chat_tool_call() for block in tool_uses],
                    "reasoning_content": reasoning or None,
                }
            )
        return messages

    def _blocks_of_type(self, block_type: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type == block_type]


# Anthropic calls a tool "custom" if the client defines and runs it. OpenAI calls that a function.
class CustomTool(RequestObject):
    name: str
    description: str | None = None
    input_schema: Json = Field(default_factory=dict)
    strict: bool = False

    def to_chat_tool(self) -> Json:
        function = self.model_dump(exclude={"input_schema"})
        function["parameters"] = self.input_schema
        return {"type": "function", "function": function}


class MessagesToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def to_chat_tool_choice(self) -> str | Json:
        if self.type == "any":
            return "required"
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return self.type

    def allows_parallel_calls(self) -> bool | None:
        """Return OpenAI's `parallel_tool_calls`, which is None if the client did not say."""
        if self.disable_parallel_tool_use is None:
            return None
        return not self.disable_parallel_tool_use


class Thinking(RequestObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Integer | None = Field(None, ge=1)
    # Only "summarized" shows the reasoning. This server makes no titles, and the updates that a
    # model writes between its tool calls are sent as text.
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class OutputConfig(RequestObject):
    effort: str | None = None
    format: Json | None = None


# This is the body of /v1/messages/count_tokens. That of /v1/messages only adds `stream`.
class CountRequest(SamplingFields):
    checks_model_name = True
    ignored_fields = frozenset(
        {
            "cache_control",
            "speed",
            "inference_geo",
            "diagnostics",
            "context_management",
            "billing_policy",
            "fallbacks",
            "fallback_credit_token",
            "server_timeout_minutes",
        }
    )
    refused_fields: ClassVar[dict[str, str]] = {
        "container": _RUNS_NO_TOOLS,
        "mcp_servers": _RUNS_NO_TOOLS,
        "thread": "this server stores nothing: send the whole conversation as messages",
    }

    messages: List[InputMessage] = Field(min_length=1)
    system: TextBlocks = Field(default_factory=list)
    max_tokens: Integer | None = Field(None, ge=1, description="Default: the rest of the context.")
    tools: List[Annotated[CustomTool, require_type_in("a tool", "custom")]] = Field(
        default_factory=list
    )
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    enable_thinking: bool | None = Field(None, description="In place of `thinking`.")
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: Json = Field(default_factory=dict)

    @classmethod
    def _normalize_raw_fields(cls, data: Json) -> Json:
        """Treat `output_format`, or else `output_config.format`, as `response_format`."""
        output_config = data.get("output_config")
        output_format = None
        if "output_format" in data:
            output_format = data.pop("output_format")
        elif isinstance(output_config, dict):
            output_format = output_config.get("format")
        if output_format:
            data.setdefault("response_format", output_format)
        return super()._normalize_raw_fields(data)

    def to_conversation(self) -> Conversation:
        messages: list[Json] = []
        if self.system:
            messages.append({"role": "system", "content": chat_content(self.system)})
        for message in self._uncleared_messages():
            messages.extend(message.to_chat_messages())

        # A final assistant message is the start of the reply, which the model continues.
        last = messages[-1]
        continues_last = last["role"] == "assistant" and not last["tool_calls"]
        if continues_last and not last["content"] and len(messages) > 1:
            messages.pop()  # An empty one leaves nothing to continue, so a new turn begins.
            continues_last = False

        return Conversation.parse(
            {
                "messages": messages,
                "tools": [tool.to_chat_tool() for tool in self.tools],
                "tool_choice": self.tool_choice.to_chat_tool_choice(),
                "parallel_tool_calls": self.tool_choice.allows_parallel_calls(),
                "continue_final_message": continues_last,
                "reasoning_effort": self.output_config.effort,
                "enable_thinking": self._is_thinking_enabled(),
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )

    def _uncleared_messages(self) -> list[InputMessage]:
        """Return the messages, without the system messages that a later user message clears."""
        last_user_index = -1
        for index, message in enumerate(self.messages):
            if message.role == "user":
                last_user_index = index

        kept = []
        for index, message in enumerate(self.messages):
            is_temporary = message.role == "system" and message.clear_at != "never"
            if not is_temporary or index > last_user_index:
                kept.append(message)
        return kept

    def _is_thinking_enabled(self) -> bool:
        """Return what `thinking` or `enable_thinking` asks for, and raise if they disagree."""
        is_enabled = self.thinking.type != "disabled"
        if self.enable_thinking is None:
            return is_enabled
        if "thinking" in self.model_fields_set and is_enabled != self.enable_thinking:
            raise RequestError("it conflicts with its alias thinking", "enable_thinking")
        return self.enable_thinking


class MessagesRequest(CountRequest):
    stream: bool = False

    def to_generation_request(self) -> GenerationRequest:
        return GenerationRequest(
            prompts=[self.to_conversation()],
            prompt_field="messages",
            sampling_fields=self,
            max_tokens=self.max_tokens,
            parse_reply=True,
            reasoning_budget=self.thinking.budget_tokens,
        )
