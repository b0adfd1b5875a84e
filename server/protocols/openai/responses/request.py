"""The body of /v1/responses, as a conversation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from server.protocols.openai.responses.custom import CustomFormat, as_arguments, as_function
from worker.api import (
    Conversation,
    Function,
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

_STATELESS = "this server stores nothing: send the whole conversation as input"
_TEXTS = ("input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text")


class TextPart(RequestObject):
    text: str = ""
    refusal: str = ""


def _as_parts(value: object) -> object:
    return [{"text": value}] if isinstance(value, str) else value


Content = Annotated[
    List[Annotated[TextPart, one_of("a part", *_TEXTS)]],
    BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart]),
]


Role = Annotated[Literal["user", "assistant", "system", "developer"], BeforeValidator(folded_role)]
_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


class Item(RequestObject):
    type: str = "message"
    role: Role | None = None
    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = "{}"
    input: str = ""  # of a custom tool, in place of `arguments`
    output: Annotated[
        Content, BeforeValidator(with_media_as_notes, json_schema_input_type=str | list[Json])
    ] = Field(default_factory=list)

    def call(self) -> Json:
        arguments = as_arguments(self.input) if self.type == "custom_tool_call" else self.arguments
        function = {"name": _joined(self.namespace, self.name), "arguments": arguments}
        return {"id": self.call_id, "function": function}


def _not_a_reference(item: object) -> object:
    """Refuse an item that only names an earlier one. Its `type` is optional."""
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise ValueError(
            "an 'item_reference' cannot be looked up, because this server stores nothing: "
            "set store: false in the client, which then sends each item whole"
        )
    return item


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


_ITEMS = one_of("an item", "message", *_CALLS, *_OUTPUTS, "reasoning")


class CallableTool(Function):
    """A function, or a custom tool, which takes free text."""

    type: str = "function"
    format: CustomFormat | None = None

    def function(self) -> Function:
        """Return the function that the model is shown."""
        if self.type == "custom":
            return as_function(self.name, self.description, self.format)
        return self


class Tool(CallableTool):
    """A tool that can be called, or a namespace of them."""

    namespace: str = ""  # where a choice names one function of it
    tools: List[Annotated[CallableTool, one_of("a tool", "function", "custom")]] = Field(
        default_factory=list
    )

    def members(self) -> Iterator[tuple[str, CallableTool]]:
        """Yield each tool that can be called, with its namespace."""
        if self.type != "namespace":
            yield self.namespace, self
            return
        for index, member in enumerate(self.tools):
            whole = None if index else self.description  # once, or a prompt could grow as a square
            about = "\n".join(filter(None, [whole, member.description]))
            yield self.name, member.model_copy(update={"description": about or None})


Tools = List[Annotated[Tool, one_of("a tool", "function", "custom", "namespace")]]


@dataclass(frozen=True)
class Callee:
    """A tool as its client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False


class _Input(Conversation):
    messages_field = "input"


class ToolChoice(RequestObject):
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Tools = Field(default_factory=list)


class Reasoning(RequestObject):
    effort: str | None = None


class TextOptions(RequestObject):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: str | None = None


class ResponsesRequest(SamplingFields):
    checks_model = True
    hints = frozenset(
        {"truncation", "max_tool_calls", "client_metadata", "access_programs"}
        | {"background_options", "storage_routing", "image"}  # of things that are refused
    )
    refused: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            ["previous_response_id", "conversation", "prompt", "background"], _STATELESS
        ),
        "context_management": "it is not supported here",
    }

    input: Annotated[
        List[Annotated[Item, _ITEMS, BeforeValidator(_not_a_reference)]],
        BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
    ] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: Integer | None = Field(None, ge=1)
    tools: Tools = Field(default_factory=list)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[ToolChoice, one_of("a choice", "function", "custom", "allowed_tools")]
    ) = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    enable_thinking: bool | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    include: List[str] = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)
    stream: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    @classmethod
    def _settle(cls, data: Json) -> Json:
        text = data.get("text")
        if isinstance(text, dict) and text.get("format"):
            data.setdefault("response_format", text["format"])
        return super()._settle(data)

    def order(self) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("log-probabilities are on /v1/chat/completions", "include")
        chat = {
            "messages": self._turns(),
            "tools": _flat(self.tools),
            "tool_choice": self._choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "enable_thinking": self.enable_thinking,
            "verbosity": self.text.verbosity,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return GenerationRequest(
            [_Input.parse(chat)], "input", self, self.max_output_tokens, parsed=True
        )

    def callees(self) -> dict[str, Callee]:
        """Return the tools by the names that the model calls."""
        found: dict[str, Callee] = {}
        for space, member in (pair for tool in self.tools for pair in tool.members()):
            callee = Callee(member.name, space, member.type == "custom")
            if found.setdefault(_joined(space, member.name), callee) != callee:
                raise RequestError("two have one name, once their namespaces are added", "tools")
        return found

    def _choice(self) -> object:
        if isinstance(choice := self.tool_choice, str):
            return choice
        if choice.type != "allowed_tools":
            return {
                "type": "function",
                "function": {"name": _joined(choice.namespace, choice.name)},
            }
        allowed = {"mode": choice.mode, "tools": _flat(choice.tools)}
        return {"type": "allowed_tools", "allowed_tools": allowed}

    def _turns(self) -> list[Json]:
        """A reply's reasoning, text and calls are items of their own, and one turn again here."""
        turns: list[Json] = [{"role": "system", "content": self.instructions}] * bool(
            self.instructions
        )

        def reply(*absent: str) -> Json:
            last = turns[-1] if turns else {}
            if last.get("role") != "assistant" or any(key in last for key in absent):
                turns.append({"role": "assistant"})
            return turns[-1]

        for number, item in enumerate(self.input):
            if item.type in _CALLS:
                reply().setdefault("tool_calls", []).append(item.call())
            elif item.type in _OUTPUTS:
                turns.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)}
                )
            elif item.type == "reasoning":
                if thought := _text(item.content or item.summary):
                    reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = (
                        thought
                    )
            elif item.role == "assistant":
                reply("content")["content"] = _text(item.content)
            elif item.role:
                turns.append({"role": item.role, "content": _text(item.content)})
            else:
                raise RequestError("a message needs a role", f"input.{number}")
        return turns


def _text(parts: list[TextPart]) -> str:
    return "\n".join(part.text or part.refusal for part in parts)


def _joined(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _flat(tools: list[Tool]) -> list[Json]:
    """Return the tools as those of a chat completion."""
    flat = []
    for space, member in (pair for tool in tools for pair in tool.members()):
        function = vars(member.function()) | {"name": _joined(space, member.name)}
        flat.append({"type": "function", "function": function})
    return flat
