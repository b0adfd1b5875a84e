"""For one chat request: which tools the model sees, what binds its reply, and how to read it."""

import json
from typing import TYPE_CHECKING, Any

from server.protocols.openai.requests import ChatRequest, Function, Tool
from worker.errors import RequestError
from worker.intake.grammar import grammar_of, json_rule
from worker.intake.tool_prompts import CALL_CLOSE, CALL_OPEN, names_calls_in_metadata
from worker.replies.calls import (
    BareCalls,
    NamedCalls,
    Parser,
    PlainText,
    TaggedCalls,
    TemplateParser,
    Thinking,
)

if TYPE_CHECKING:
    from worker.intake.jobs import JobBuilder


class ToolPlan:
    def __init__(self, request: ChatRequest, builder: "JobBuilder") -> None:
        choice = request.tool_choice
        functions = [] if choice == "none" else [tool.function for tool in request.tools]
        self.tools = [
            {"type": "function", "function": f.model_dump(exclude_none=True)} for f in functions
        ]
        if isinstance(choice, Tool):
            functions = [f for f in functions if f.name == choice.function.name]
        if choice not in ("none", "auto") and not functions:
            raise RequestError("it needs a function that is among the tools", "tool_choice")
        self._names = {function.name for function in functions}
        self._codec = builder.codec
        self._template = builder.chat.template(bool(functions)) or ""

        self.grammar = grammar_of(request)
        if functions and (choice != "auto" or self.grammar):
            several = choice == "required" and request.parallel_tool_calls is True
            rules = _call_rules(functions, several)
            if choice == "auto" and self.grammar:  # a call, or an answer in the form asked for
                answer = self.grammar[0].removeprefix("start:")
                self.grammar = f"start: calls | answer\nanswer:{answer}{rules}", self.grammar[1]
            else:
                self.grammar = f"start: calls\n{rules}", "tools"

        shipped = getattr(self._codec.tokenizer, "response_template", None)
        self._by_template = bool(shipped) and not self.grammar
        markers = {CALL_OPEN, "<think>"} & set(self._codec.special_tokens.values())
        self.needs_special_tokens = self._by_template or bool(markers)

    def parser(self, prompt: list[int]) -> Parser:
        if self._by_template:
            prefix = self._codec.decode(prompt, keep_special=True)
            inner = self._codec.tokenizer.get_response_parser(prefix=prefix, tools=self.tools)
            return TemplateParser(inner)
        calls: Parser = TaggedCalls(self._names) if self._names else PlainText()
        if self.grammar:
            return calls
        if self._names and names_calls_in_metadata(self._template):
            calls = NamedCalls(self._names, calls)
        elif self._names:
            calls = BareCalls(self._names, calls)
        opened = self._codec.decode(prompt[-8:], keep_special=True).rstrip().endswith("<think>")
        return Thinking(calls, opened)


def _call_rules(functions: list[Function], several: bool) -> str:
    """Calls in Hermes' form, which is plain text, so any model can be held to it."""
    options, rules = [], ""
    for index, function in enumerate(functions):
        head = f'{CALL_OPEN}\n{{"name": {json.dumps(function.name)}, "arguments": '
        options.append(f"{json.dumps(head)} arguments_{index}")
        schema: dict[str, Any] = {"type": "object", **(function.parameters or {})}
        if (
            not {"allOf", "anyOf", "oneOf", "$ref", "required"} & set(schema)
            or "properties" in schema
        ):
            schema.setdefault("additionalProperties", False)
        rules += f"arguments_{index}: {json_rule(schema)}\n"
    tail = json.dumps(f"}}\n{CALL_CLOSE}")
    more = ' ("\\n" call)*' if several else ""
    return f"calls: call{more}\ncall: ({' | '.join(options)}) {tail}\n{rules}"
