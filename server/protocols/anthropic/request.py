"""The body of /v1/messages, as a conversation."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from worker.errors import RequestError
from worker.intake.body import Integer, List, Part, one_of
from worker.intake.json_values import Json
from worker.intake.messages import Conversation
from worker.intake.request import Order, SamplingFields


def _as_blocks(value: object) -> object:
    return [{"text": value}] if isinstance(value, str) else value


class TextBlock(Part):
    type: str = "text"
    # A tool that a client's search has found is only named: the model is shown all from the start.
    text: str = Field("", validation_alias=AliasChoices("text", "tool_name"))


Texts = Annotated[
    List[Annotated[TextBlock, one_of("a block", "text", "tool_reference")]],
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[TextBlock]),
]


class ContentBlock(TextBlock):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Texts = Field(default_factory=list)
    is_error: bool = False


_BLOCKS = one_of("a block", "text", "thinking", "redacted_thinking", "tool_use", "tool_result")


class InputMessage(Part):
    role: Literal["user", "assistant", "system"]
    clear_at: Literal["never"] = "never"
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
        for block in of("tool_result"):
            text = "Error: " * block.is_error + _text(block.content)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
        if of("text") or not of("tool_result"):
            calls = [
                {"id": b.id, "function": {"name": b.name, "arguments": b.input}}
                for b in of("tool_use")
            ]
            turn = {"role": self.role, "content": _text(of("text")), "tool_calls": calls}
            yield turn | {"reasoning_content": "".join(b.thinking for b in of("thinking")) or None}


class CustomTool(Part):
    name: str
    description: str | None = None
    input_schema: Json = Field(default_factory=dict)
    strict: bool = False


class Choice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Part):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Integer | None = Field(None, ge=1)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputConfig(Part):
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
        turns += [turn for message in self.messages for turn in message.turns()]
        choice, last = self.tool_choice, turns[-1]
        prefills = last["role"] == "assistant" and not last["tool_calls"]
        if prefills and not last["content"] and len(turns) > 1:
            turns, prefills = turns[:-1], False
        named = {"type": "function", "function": {"name": choice.name}}
        one, thinks = choice.disable_parallel_tool_use, self.thinking.type != "disabled"
        switches = dict.fromkeys(["enable_thinking", "thinking"], thinks)
        return Conversation.parse(
            {
                "messages": turns,
                "tools": list(map(_tool, self.tools)),
                "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
                "parallel_tool_calls": None if one is None else not one,
                "continue_final_message": prefills,
                "reasoning_effort": self.output_config.effort,
                "chat_template_kwargs": switches | self.chat_template_kwargs,
            }
        )


class MessagesRequest(CountRequest):
    stream: bool = False

    def order(self) -> Order:
        chat, budget = self.conversation(), self.thinking.budget_tokens
        return Order([chat], "messages", self, self.max_tokens, parsed=True, thinking_tokens=budget)


def _text(blocks: list[TextBlock] | list[ContentBlock]) -> str:
    return "\n".join(block.text for block in blocks)


def _tool(tool: CustomTool) -> Json:
    function = tool.model_dump(exclude={"input_schema"}) | {"parameters": tool.input_schema}
    return {"type": "function", "function": function}
