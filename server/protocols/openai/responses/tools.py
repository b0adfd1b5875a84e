"""This module converts the tools of /v1/responses to those of a chat completion.

A chat template knows only a flat list of functions. So a member of a namespace is shown to the
model as `namespace__name`, and a custom tool is shown as a function of one string.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from server.protocols.openai.responses.custom_tools import CustomFormat, custom_tool_as_function
from worker.api import Function, Json, List, RequestError, RequestObject, require_type_in


class CallableTool(Function):
    """A function, or a custom tool, which takes free text."""

    type: str = "function"
    format: CustomFormat | None = None

    def as_function(self) -> Function:
        """Return the function that the model is shown."""
        if self.type == "custom":
            return custom_tool_as_function(self.name, self.description, self.format)
        return self


class ResponsesTool(CallableTool):
    """A tool that can be called, or a namespace of them."""

    namespace: str = ""  # This is set where a `tool_choice` names one member of a namespace.
    tools: List[Annotated[CallableTool, require_type_in("a tool", "function", "custom")]] = Field(
        default_factory=list
    )

    def members(self) -> Iterator[tuple[str, CallableTool]]:
        """Yield the namespace and the definition of each tool that can be called."""
        if self.type != "namespace":
            yield self.namespace, self
            return
        for index, member in enumerate(self.tools):
            descriptions = []
            # Only the first member gets the namespace's description. If every member repeated it,
            # the prompt could grow with the square of the request's size.
            if index == 0 and self.description:
                descriptions.append(self.description)
            if member.description:
                descriptions.append(member.description)
            description = "\n".join(descriptions) or None
            yield self.name, member.model_copy(update={"description": description})


ToolList = List[
    Annotated[ResponsesTool, require_type_in("a tool", "function", "custom", "namespace")]
]


class ToolChoice(RequestObject):
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: ToolList = Field(default_factory=list)

    def to_chat_tool_choice(self) -> Json:
        if self.type == "allowed_tools":
            allowed = {"mode": self.mode, "tools": to_chat_tools(self.tools)}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        return {"type": "function", "function": {"name": qualified_name(self.namespace, self.name)}}


@dataclass(frozen=True)
class ToolIdentity:
    """An identity names a tool as the client knows it, which may differ from the model's name."""

    name: str
    namespace: str = ""
    is_custom: bool = False


def qualified_name(namespace: str, name: str) -> str:
    """Return the name by which the model calls a tool."""
    if namespace:
        return f"{namespace}__{name}"
    return name


def to_chat_tools(tools: list[ResponsesTool]) -> list[Json]:
    """Return the tools as those of a chat completion."""
    chat_tools = []
    for namespace, member in _all_members(tools):
        function = vars(member.as_function()) | {"name": qualified_name(namespace, member.name)}
        chat_tools.append({"type": "function", "function": function})
    return chat_tools


def tool_identities(tools: list[ResponsesTool]) -> dict[str, ToolIdentity]:
    """Return the identity of each tool, by the name that the model calls."""
    identities: dict[str, ToolIdentity] = {}
    for namespace, member in _all_members(tools):
        identity = ToolIdentity(member.name, namespace, is_custom=member.type == "custom")
        name = qualified_name(namespace, member.name)
        if name in identities and identities[name] != identity:
            raise RequestError(f"two tools are both named {name}, with their namespaces", "tools")
        identities[name] = identity
    return identities


def echo_tool(tool: CallableTool) -> Json:
    """Return a tool as a response repeats it in its `tools` field."""
    if isinstance(tool, ResponsesTool) and tool.type == "namespace":
        return {
            "type": "namespace",
            "name": tool.name,
            "description": tool.description or "",
            "tools": [echo_tool(member) for member in tool.tools],
        }
    if tool.type == "custom":
        return tool.model_dump(include={"type", "name", "description", "format"}, exclude_none=True)
    function = {field: getattr(tool, field) for field in Function.model_fields}
    return {"type": "function", **function}


def _all_members(tools: list[ResponsesTool]) -> Iterator[tuple[str, CallableTool]]:
    for tool in tools:
        yield from tool.members()
