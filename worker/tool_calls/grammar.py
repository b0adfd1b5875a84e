"""`ReplyGrammar` turns a model's reply format into a grammar for constrained decoding.

It writes llguidance's Lark dialect, which `rule_builder.py` introduces. llguidance enforces JSON
arguments itself, and `tagged_grammar.py` writes the rules for any others.
"""

from worker.request_types.json_values import Json
from worker.request_types.messages import Function
from worker.structured.rules import Grammar, RuleValidator, json_rule
from worker.tool_calls.format import HERMES, ReasoningFormat, ToolCallFormat
from worker.tool_calls.markup import NAME
from worker.tool_calls.rule_builder import OPTIONAL_SPACE, RuleBuilder
from worker.tool_calls.tagged_grammar import (
    COMBINATOR_KEYWORDS,
    TaggedArgumentsGrammar,
    UnsupportedSchemaError,
)

# With one of these, a schema that lists no `properties` may still expect some keys.
_KEYWORDS_THAT_IMPLY_KEYS = {*COMBINATOR_KEYWORDS, "$ref", "required"}


class ReplyGrammar:
    """This writes expressions for the parts of a reply. `build` adds the rules that they use."""

    def __init__(self, special_token_ids: dict[str, int], is_valid: RuleValidator) -> None:
        """Start a grammar. `special_token_ids` has the special tokens in the format's markup."""
        self._builder = RuleBuilder(special_token_ids)
        self._is_valid = is_valid

    def build(self, field: str, start: str, rules: str = "") -> Grammar:
        """Return the grammar whose start rule is `start`. Its errors name the request's `field`."""
        return Grammar(field, start, rules + self._builder.source())

    def exact_markup(self, markup: str) -> str:
        """Return an expression for exactly this markup."""
        return self._builder.exact(markup)

    def loose_markup(self, markup: str) -> str:
        """Return an expression for markup whose leading whitespace is left to the model."""
        return self._builder.loose(markup)

    def reasoning_rule(self, reasoning: ReasoningFormat, opened: bool) -> str:
        """Return an expression for reasoning and its markers. The prompt may have `opened` it."""
        through_close = self._builder.text_until(reasoning.close.strip())
        if opened:
            return through_close
        return f"{OPTIONAL_SPACE} {self._builder.exact(reasoning.open.strip())} {through_close}"

    def calls_rule(
        self, call_format: ToolCallFormat, functions: list[Function], several: bool, forced: bool
    ) -> tuple[ToolCallFormat, str]:
        """Return the format that is enforced, and an expression for one call or `several`.

        The format is Hermes' if `call_format` cannot express a schema. A call that is not `forced`
        by `tool_choice` must be recognized however the model begins it.
        """
        savepoint = self._builder.savepoint()
        arguments_by_name = {}
        try:
            for function in functions:
                arguments_by_name[function.name] = self.arguments_rule(call_format, function)
        except UnsupportedSchemaError:
            self._builder.roll_back(savepoint)
            return self.calls_rule(HERMES, functions, several=several, forced=forced)

        if forced:
            expressions = [self._call_rule([call_format.header], arguments_by_name)]
        else:
            headers = map(str.lstrip, [call_format.header, *call_format.other_headers])
            distinct_headers = list(dict.fromkeys(headers))
            expressions = [OPTIONAL_SPACE, self._call_rule(distinct_headers, arguments_by_name)]
        if several and call_format.next_header:
            next_call = self._call_rule([call_format.next_header], arguments_by_name)
            expressions.append(f"{next_call}*")
        expressions.append(self._builder.exact(call_format.footer))
        return call_format, " ".join(expressions)

    def arguments_rule(self, call_format: ToolCallFormat, function: Function) -> str:
        """Return an expression for a function's arguments."""
        schema: Json = {"type": "object", **(function.parameters or {})}
        if call_format.tagged_arguments:
            tagged_grammar = TaggedArgumentsGrammar(
                self._builder, call_format, schema, self._is_valid, strict=function.strict
            )
            return tagged_grammar.write_arguments(function.name)
        if "properties" in schema or _KEYWORDS_THAT_IMPLY_KEYS.isdisjoint(schema):
            schema.setdefault("additionalProperties", False)
        expression = json_rule(schema, "tools", self._is_valid, strict=function.strict)
        return self._builder.add_rule(expression)

    def _call_rule(self, headers: list[str], arguments_by_name: dict[str, str]) -> str:
        """Return a rule for any of the headers, with any function's name and its arguments."""
        choices = []
        for header in headers:
            for name, arguments in arguments_by_name.items():
                named_header = self._builder.loose(header.replace(NAME, name))
                choices.append(f"{named_header} {arguments}")
        return self._builder.add_choice(choices)
