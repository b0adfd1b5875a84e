"""For one conversation: what binds the reply, and how to read it."""

import json
from collections.abc import Callable
from functools import partial

from worker.errors import RequestError
from worker.intake.chat import Chat
from worker.intake.codec import Codec
from worker.intake.json_values import Json
from worker.intake.messages import Conversation, Function, Tool
from worker.intake.rules import Grammar, json_rule
from worker.intake.tool_prompts import names_calls_in_metadata
from worker.replies.calls import CALL_CLOSE, CALL_OPEN, BareCalls, NamedCalls, TaggedCalls
from worker.replies.pieces import Parser, PlainText
from worker.replies.reasoning import Thinking, is_thinking
from worker.replies.template import TemplateParser


class ToolPlan:
    def __init__(
        self, conversation: Conversation, answer: Grammar | None, codec: Codec, chat: Chat
    ) -> None:
        """`answer` is the format asked of a reply that is no call."""
        choice = conversation.tool_choice
        functions = [] if choice == "none" else [tool.function for tool in conversation.tools]
        if isinstance(choice, Tool):
            functions = [f for f in functions if f.name == choice.function.name]
        if choice not in ("none", "auto") and not functions:
            raise RequestError("it needs a function that is among the tools", "tool_choice")
        self._conversation = conversation
        self._names = {function.name for function in functions}
        self._codec = codec
        self._by_metadata = names_calls_in_metadata(chat.template(bool(functions)) or "")

        self.grammar = answer
        if functions and choice != "auto":
            several = choice == "required" and conversation.parallel_tool_calls is True
            self.grammar = Grammar("tools", "calls", _call_rules(functions, several))
        elif functions and answer:
            rules = f"answer: {answer.start}\n{answer.rules}{_call_rules(functions, False)}"
            self.grammar = Grammar(answer.field, "calls | answer", rules)

        shipped = getattr(codec.tokenizer, "response_template", None)
        self._by_template = bool(shipped) and not self.grammar
        markers = {CALL_OPEN, "<think>"} & set(codec.special_tokens.values())
        self.needs_special_tokens = self._by_template or bool(markers)

    def parsers(self, prompt: list[int]) -> Callable[[], Parser]:
        """What makes a parser for each reply to this prompt."""
        codec, conversation = self._codec, self._conversation
        if self._by_template:
            prefix, tools = codec.decode(prompt, keep_special=True), conversation.offered_tools
            inner = partial(codec.tokenizer.get_response_parser, prefix=prefix, tools=tools)
            return lambda: TemplateParser(inner())
        opened = codec.decode(prompt[-8:], keep_special=True).rstrip().endswith("<think>")
        if conversation.continue_final_message and conversation.messages:
            opened = is_thinking(conversation.messages[-1].content or "")
        return partial(self._parser, opened)

    def _parser(self, thinking: bool) -> Parser:
        calls: Parser = TaggedCalls(self._names) if self._names else PlainText()
        if self.grammar:
            return calls
        if self._names:
            calls = (NamedCalls if self._by_metadata else BareCalls)(self._names, calls)
        return Thinking(calls, thinking)


def _call_rules(functions: list[Function], several: bool) -> str:
    """Calls in Hermes' form, which is plain text, so any model can be held to it."""
    options, rules = [], ""
    for index, function in enumerate(functions):
        head = f'{CALL_OPEN}\n{{"name": {json.dumps(function.name)}, "arguments": '
        options.append(f"{json.dumps(head)} arguments_{index}")
        schema: Json = {"type": "object", **(function.parameters or {})}
        if (
            not {"allOf", "anyOf", "oneOf", "$ref", "required"} & set(schema)
            or "properties" in schema
        ):
            schema.setdefault("additionalProperties", False)
        rules += f"arguments_{index}: {json_rule(schema, function.strict, 'tools')}\n"
    tail = json.dumps(f"}}\n{CALL_CLOSE}")
    more = ' ("\\n" call)*' if several else ""
    return f"calls: call{more}\ncall: ({' | '.join(options)}) {tail}\n{rules}"
