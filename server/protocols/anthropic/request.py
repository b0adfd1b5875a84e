"""The body of /v1/messages, as a conversation."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from worker.api import (
    Conversation,
    GenerationRequest,
    Integer,
    Json,
    List,
    RequestError,
    RequestObject,
    SamplingFields,
    folded_role,
    one_of,
    with_media_as_notes,
)


def _as_blocks(value: object) -> object:
    return [{"text": value}] if isinstance(value, str) else value


class TextBlock(RequestObject):
    type: str = "text"
    # A tool that a client's search has found is only named: the model is shown all from the start.
    text: str = Field("", validation_alias=AliasChoices("text", "tool_name"))


Texts = Annotated[
    List[Annotated[TextBlock, one_of("a block", "text", "tool_reference")]],
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[TextBlock]),
]


def _readable(content: object) -> object:
    """Return a tool result's blocks as text blocks."""
    if not isinstance(content, list):
        return content
    return with_media_as_notes([part for block in content for part in _unpacked(block)])


def _unpacked(block: object) -> list[object]:
    """Return the blocks that a search result, or a document made of text, holds."""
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


class ContentBlock(TextBlock):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Annotated[
        Texts, BeforeValidator(_readable, json_schema_input_type=str | list[Json])
    ] = Field(default_factory=list)
    is_error: bool = False
    status: str = ""  # "failed" means the same as `is_error`


_BLOCKS = one_of("a block", "text", "thinking", "redacted_thinking", "tool_use", "tool_result")


class InputMessage(RequestObject):
    role: Annotated[Literal["user", "assistant", "system"], BeforeValidator(folded_role)]
    clear_at: Literal["never", "next_user_message"] = "never"
    content: Annotated[
        List[Annotated[ContentBlock, _BLOCKS]],
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[ContentBlock]),
    ]

    def turns(self) -> Iterator[Json]:
        def of(kind: str) -> list[ContentBlock]:
            return [block for block in self.content if block.type == kind]

        if of("tool_result" if self.role == "assistant" else "tool_use"):
            raise RequestError(
                "tool_use is the assistant's, and tool_result the user's", "messages"
            )
        if self.clear_at != "never" and self.role != "system":
            raise RequestError("only a system message takes clear_at", "messages")
        for block in of("tool_result"):
            text = _text(block.content)
            if block.is_error or block.status == "failed":
                text = f"Error: {text}"
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
        if of("text") or not of("tool_result"):
            calls = [
                {"id": b.id, "function": {"name": b.name, "arguments": b.input}}
                for b in of("tool_use")
            ]
            turn = {"role": self.role, "content": _text(of("text")), "tool_calls": calls}
            yield turn | {"reasoning_content": "".join(b.thinking for b in of("thinking")) or None}


class CustomTool(RequestObject):
    name: str
    description: str | None = None
    input_schema: Json = Field(default_factory=dict)
    strict: bool = False


class Choice(RequestObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(RequestObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Integer | None = Field(None, ge=1)
    # Only the first shows the thought. No titles are made, and notes between calls come as text.
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class OutputConfig(RequestObject):
    effort: str | None = None
    format: Json | None = None


class CountRequest(SamplingFields):
    checks_model = True
    hints = frozenset(
        {"cache_control", "speed", "inference_geo", "diagnostics", "context_management"}
        | {"billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"}
    )
    refused: ClassVar[dict[str, str]] = {
        **dict.fromkeys(["container", "mcp_servers"], "this server runs no tools itself"),
        "thread": "this server stores nothing: send the whole conversation as messages",
    }

    messages: List[InputMessage] = Field(min_length=1)
    system: Texts = Field(default_factory=list)
    max_tokens: Integer | None = Field(None, ge=1, description="Default: the rest of the context.")
    tools: List[Annotated[CustomTool, one_of("a tool", "custom")]] = Field(default_factory=list)
    tool_choice: Choice = Field(default_factory=Choice)
    thinking: Thinking = Field(default_factory=Thinking)
    enable_thinking: bool | None = Field(None, description="In place of `thinking`.")
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: Json = Field(default_factory=dict)

    @classmethod
    def _settle(cls, data: Json) -> Json:
        config = data.get("output_config")
        wanted = config.get("format") if isinstance(config, dict) else None
        if wanted := data.pop("output_format", wanted):
            data.setdefault("response_format", wanted)
        return super()._settle(data)

    def conversation(self) -> Conversation:
        turns = [{"role": "system", "content": _text(self.system)}] if self.system else []
        turns += [turn for message in self._shown_messages() for turn in message.turns()]
        choice, last = self.tool_choice, turns[-1]
        prefills = last["role"] == "assistant" and not last["tool_calls"]
        if prefills and not last["content"] and len(turns) > 1:
            turns, prefills = turns[:-1], False
        named = {"type": "function", "function": {"name": choice.name}}
        one = choice.disable_parallel_tool_use
        return Conversation.parse(
            {
                "messages": turns,
                "tools": list(map(_tool, self.tools)),
                "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
                "parallel_tool_calls": None if one is None else not one,
                "continue_final_message": prefills,
                "reasoning_effort": self.output_config.effort,
                "enable_thinking": self._thinks(),
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )

    def _shown_messages(self) -> list[InputMessage]:
        """Return the messages but for the system messages that a later user message clears."""
        users = [i for i, message in enumerate(self.messages) if message.role == "user"]
        last_user = max(users, default=-1)
        return [
            message
            for index, message in enumerate(self.messages)
            if message.role != "system" or message.clear_at == "never" or index > last_user
        ]

    def _thinks(self) -> bool:
        thinks = self.thinking.type != "disabled"
        if self.enable_thinking is None:
            return thinks
        if "thinking" in self.model_fields_set and thinks != self.enable_thinking:
            raise RequestError("it differs from thinking, which means the same", "enable_thinking")
        return self.enable_thinking


class MessagesRequest(CountRequest):
    stream: bool = False

    def order(self) -> GenerationRequest:
        chat, budget = self.conversation(), self.thinking.budget_tokens
        return GenerationRequest(
            [chat], "messages", self, self.max_tokens, parsed=True, thinking_tokens=budget
        )


def _text(blocks: list[TextBlock] | list[ContentBlock]) -> str:
    return "\n".join(block.text for block in blocks)


def _tool(tool: CustomTool) -> Json:
    function = tool.model_dump(exclude={"input_schema"}) | {"parameters": tool.input_schema}
    return {"type": "function", "function": function}
