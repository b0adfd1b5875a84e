"""This module chooses the grammar that constrains a chat reply, and the parser that reads it.

A reply is constrained in one of four ways:

- If a tool call is required, a grammar of tool calls covers the whole reply.
- If an output format is asked for and no tool may be called, its grammar covers the whole reply.
- If there is an output format and tools may be called, the reply's start decides which applies.
- Otherwise the reply is free, except that a call to a strict function triggers its grammar.

In the first three the reply is "fully constrained", though it may still start with free reasoning.
"""

from collections.abc import Callable
from functools import partial

from worker.request_types.messages import Conversation, Function
from worker.request_types.output_formats import OutputFormat
from worker.sampling.constraint import Constraint
from worker.structured.compiler import GrammarCompiler
from worker.structured.grammar import GrammarConstraint
from worker.structured.rules import Grammar, grammar_of
from worker.tokenizer import Tokenizer
from worker.tool_calls.call_or_answer import CallOrAnswer, call_start_pattern
from worker.tool_calls.deltas import Parser
from worker.tool_calls.format import HERMES, ReplyFormat, ToolCallFormat, dumps
from worker.tool_calls.grammar import ReplyGrammar
from worker.tool_calls.markup import ID
from worker.tool_calls.parser import ParserOptions, ReplyParser
from worker.tool_calls.reasoning_tracker import ReasoningTracker
from worker.tool_calls.response_template import ResponseTemplateParser
from worker.tool_calls.rule_builder import OPTIONAL_SPACE
from worker.tool_calls.schemas import Schema, schema_properties
from worker.tool_calls.toolset import Toolset
from worker.tool_calls.triggers import ReasoningBudget, StrictCallTrigger, call_header_pattern

# This many tokens at the end of the prompt are searched for a tag that opens or closes reasoning.
_PROMPT_TAIL_TOKENS = 24
_LLAMA_TOOL_CALL_TOKEN = "<|python_tag|>"
# These are rules in Lark's notation.
_EMPTY_TEXT_RULE = '""'
_ANY_TEXT_RULE = "/(?s:.*)/"

ConstraintFactory = Callable[[], Constraint]


class ReplyPlan:
    """A plan makes the constraint and the parser for each sequence of one chat request."""

    def __init__(
        self,
        *,
        conversation: Conversation,
        prompt_ids: list[int],
        answer_format: OutputFormat | None,
        reply_format: ReplyFormat,
        tokenizer: Tokenizer,
        compiler: GrammarCompiler,
        parse_reply: bool,
    ) -> None:
        """`answer_format` is the client's format for a reply that is not a tool call.

        If `parse_reply` is false, the client gets the raw text, in which nothing sets reasoning
        apart. The format then applies from the first token.
        """
        self._conversation = conversation
        self._prompt_ids = prompt_ids
        self._answer_format = answer_format
        self._reply_format = reply_format
        self._tokenizer = tokenizer
        self._compiler = compiler
        self._parse_reply = parse_reply

        tool_choice = conversation.resolve_tool_choice()
        self._functions = tool_choice.functions
        self._call_required = tool_choice.call_required
        self._fully_constrained = self._call_required or answer_format is not None
        # `constraint_factory` fills this by function name, unless the reply is fully constrained.
        self._strict_call_grammars: dict[str, GrammarConstraint] = {}

        prompt_tail_ids = prompt_ids[-_PROMPT_TAIL_TOKENS:]
        prompt_tail = tokenizer.decode(prompt_tail_ids, keep_special=True).rstrip()
        self._starts_in_reasoning = self._has_open_reasoning(prompt_tail)
        self._may_open_reasoning = self._allows_new_reasoning(prompt_tail)
        self._format_token_ids = self._find_format_tokens()

        # transformers can parse a reply itself, if the tokenizer has a `response_template`.
        response_template = getattr(tokenizer.hf_tokenizer, "response_template", None)
        self._uses_response_template = bool(response_template) and not self._fully_constrained

    @property
    def parser_token_ids(self) -> frozenset[int]:
        """Return the special tokens that must stay in the text, because the parser reads them."""
        if self._uses_response_template:
            return frozenset(self._tokenizer.special_tokens)
        return frozenset(self._format_token_ids.values())

    def constraint_factory(self, reasoning_budget: int | None) -> ConstraintFactory | None:
        """Compile the reply's grammars, and return a factory of one constraint for each sequence.

        The model is made to end its reasoning after `reasoning_budget` tokens. The result is None
        if nothing constrains the reply.
        """
        new_grammar_constraint: ConstraintFactory | None
        if self._fully_constrained:
            new_grammar_constraint = self._compile_whole_reply()
        else:
            new_grammar_constraint = self._compile_strict_calls()

        reasoning_format = self._reply_format.reasoning
        if reasoning_budget is None or not reasoning_format.in_template:
            return new_grammar_constraint
        closing_ids = self._tokenizer.encode_continuation(reasoning_format.close.strip())
        new_inner_constraint = new_grammar_constraint or Constraint

        def new_budget_constraint() -> Constraint:
            return ReasoningBudget(
                self._tokenizer,
                self._new_reasoning_tracker(),
                closing_ids,
                reasoning_budget,
                new_inner_constraint(),
            )

        return new_budget_constraint

    def parser_factory(self, *, skip_special_tokens: bool) -> Callable[[], Parser]:
        """Return a factory of one parser for each sequence. Call `constraint_factory` first."""
        schemas = {function.name: function.parameters or {} for function in self._functions}
        strict_checks = {
            name: partial(self._follows_strict_grammar, name, schemas[name])
            for name in self._strict_call_grammars
        }
        # A client that has ruled a tool out must not get a call to it, which it might run.
        all_names = frozenset(tool.function.name for tool in self._conversation.tools)
        withheld_names = all_names - schemas.keys()

        if self._uses_response_template:
            new_toolset = partial(Toolset, schemas, strict_checks, withheld_names)
            return self._template_parser_factory(new_toolset, skip_special_tokens)
        options = ParserOptions(
            functions=schemas,
            strict_checks=strict_checks,
            starts_in_reasoning=self._starts_in_reasoning,
            may_open_reasoning=self._may_open_reasoning,
            continues_message=self._conversation.continue_final_message,
            is_constrained=self._fully_constrained,
            verbatim=self._answer_is_verbatim,
            withheld=withheld_names,
        )
        return partial(ReplyParser, self._reply_format, options)

    def _template_parser_factory(
        self, new_toolset: Callable[[], Toolset], skip_special_tokens: bool
    ) -> Callable[[], Parser]:
        """Return a factory of parsers that follow the tokenizer's own `response_template`."""
        tokenizer = self._tokenizer
        prompt = tokenizer.decode(self._prompt_ids, keep_special=True)
        tools = self._conversation.offered_tools
        hidden_tokens: set[str] = set()
        if skip_special_tokens:
            hidden_tokens.update(tokenizer.special_tokens.values())

        def new_parser() -> Parser:
            hf_parser = tokenizer.hf_tokenizer.get_response_parser(prefix=prompt, tools=tools)
            return ResponseTemplateParser(hf_parser, new_toolset(), hidden_tokens)

        return new_parser

    def _has_open_reasoning(self, prompt_tail: str) -> bool:
        """Return True if the prompt ends inside reasoning, as it does with a final <think>."""
        reasoning_format = self._reply_format.reasoning
        messages = self._conversation.messages
        if self._conversation.continue_final_message and messages:
            return reasoning_format.is_open_in(messages[-1].content or "")
        return prompt_tail.endswith(reasoning_format.open.strip())

    def _allows_new_reasoning(self, prompt_tail: str) -> bool:
        """Return True if the model may start its reply by opening reasoning."""
        reasoning_format = self._reply_format.reasoning
        if self._conversation.continue_final_message and self._conversation.messages:
            return False
        if prompt_tail.endswith(reasoning_format.close.strip()):
            return False  # Templates turn reasoning off by writing an empty block of it.
        if self._fully_constrained:
            return reasoning_format.in_template and not self._starts_in_reasoning
        return True

    def _find_format_tokens(self) -> dict[str, int]:
        """Return the id of each special token that the reply's tags contain, by its text."""
        reply_format = self._reply_format
        tags = [
            reply_format.reasoning.open,
            reply_format.reasoning.close,
            reply_format.answer_open,
            reply_format.answer_close,
        ]
        if self._functions:  # A model may use a common call format in place of its template's.
            tags += [
                *reply_format.tool_calls.all_markup,
                *HERMES.all_markup,
                _LLAMA_TOOL_CALL_TOKEN,
            ]
        all_tags = " ".join(tags)
        special_tokens = self._tokenizer.special_tokens
        return {text: token_id for token_id, text in special_tokens.items() if text in all_tags}

    @property
    def _answer_is_verbatim(self) -> bool:
        """Return True if even leading whitespace belongs to the answer, as it does for a regex."""
        if self._answer_format is None or self._call_required:
            return False
        return self._answer_format.kind != "schema"

    def _follows_strict_grammar(self, name: str, parameters: Schema, arguments: Schema) -> bool:
        """Return True if a call's arguments satisfy the grammar of a strict function.

        This checks a call that did not trigger the grammar, because it came in another format.
        """
        # The grammar takes the arguments only in the order of the schema's properties.
        known_arguments = {
            key: arguments[key] for key in schema_properties(parameters) if key in arguments
        }
        ordered_arguments = known_arguments | arguments
        call_format = self._reply_format.tool_calls
        if call_format.tagged_arguments:
            text = call_format.tagged_arguments.write(ordered_arguments)
        else:
            text = dumps(ordered_arguments)
        text = (text + call_format.footer).replace(ID, "0")  # Any call id will do.
        grammar = self._strict_call_grammars[name].copy()
        return grammar.try_advance_text(text.encode(errors="replace")) and grammar.is_accepting

    def _new_reasoning_tracker(self) -> ReasoningTracker:
        starts_in_reasoning = self._parse_reply and self._starts_in_reasoning
        may_open_reasoning = self._parse_reply and self._may_open_reasoning
        return ReasoningTracker(
            self._reply_format.reasoning, starts_in_reasoning, may_open_reasoning
        )

    def _new_grammar_builder(self) -> ReplyGrammar:
        return ReplyGrammar(self._format_token_ids, self._compiler.is_valid)

    def _compile_strict_calls(self) -> ConstraintFactory | None:
        """Return constraints that leave a reply free until it starts to call a strict function."""
        grammars_by_name: dict[str, GrammarConstraint | None] = {}
        for function in self._functions:
            grammar = None
            if function.strict:
                grammar = self._compiler.compile(self._arguments_grammar(function))
                self._strict_call_grammars[function.name] = grammar
            grammars_by_name[function.name] = grammar
        if not self._strict_call_grammars:
            return None
        heads = call_header_pattern(self._reply_format)
        return partial(StrictCallTrigger, self._tokenizer, heads, grammars_by_name)

    def _compile_whole_reply(self) -> ConstraintFactory:
        """Return constraints that hold a reply to tool calls, the answer format, or either."""
        compiler = self._compiler
        if self._call_required or self._answer_format is None:
            _, calls_grammar = self._calls_grammar()
            return compiler.compile(calls_grammar).copy
        answer_constraint = compiler.compile(self._answer_grammar(self._answer_format))
        if not self._functions:
            return answer_constraint.copy

        call_format, calls_grammar = self._calls_grammar()
        calls_constraint = compiler.compile(calls_grammar)
        end_constraint = compiler.compile(Grammar("tools", _EMPTY_TEXT_RULE))
        call_prefixes = call_start_pattern(call_format, self._reply_format)

        def new_constraint() -> Constraint:
            return CallOrAnswer(
                self._tokenizer,
                call_prefixes,
                self._new_reasoning_tracker(),
                calls_constraint,
                answer_constraint,
                end_constraint,
            )

        return new_constraint

    def _calls_grammar(self) -> tuple[ToolCallFormat, Grammar]:
        """Return the format that calls are held to, and the grammar of a reply that makes them."""
        builder = self._new_grammar_builder()
        conversation = self._conversation
        parallel = (
            conversation.parallel_tool_calls is True and not conversation.has_named_tool_choice
        )
        call_format, calls_rule = builder.calls_rule(
            self._reply_format.tool_calls, self._functions, parallel, self._call_required
        )
        start_rule = self._with_leading_reasoning(builder, calls_rule)
        return call_format, builder.build("tools", start_rule)

    def _answer_grammar(self, answer_format: OutputFormat) -> Grammar:
        """Return the grammar of a reply whose answer follows the client's format."""
        builder = self._new_grammar_builder()
        answer = grammar_of(answer_format, self._compiler.is_valid)
        opening_tag = ""
        if self._parse_reply and not self._conversation.continue_final_message:
            opening_tag = self._reply_format.answer_open
        if self._answer_is_verbatim:
            opening_tag = opening_tag.rstrip()
        start_rule = self._with_leading_reasoning(
            builder, f"{builder.loose_markup(opening_tag)} answer"
        )
        answer_rules = f"answer: {answer.start}\n{answer.rules}"
        return builder.build(answer.field, start_rule, answer_rules)

    def _with_leading_reasoning(self, builder: ReplyGrammar, rule: str) -> str:
        """Return a rule for the reply's reasoning, if it can have any, followed by `rule`."""
        can_reason = self._starts_in_reasoning or self._may_open_reasoning
        if not self._parse_reply or not can_reason:
            return rule
        reasoning_rule = builder.reasoning_rule(
            self._reply_format.reasoning, self._starts_in_reasoning
        )
        whitespace_rule = "" if self._answer_is_verbatim else OPTIONAL_SPACE
        quantifier = "?" if self._may_open_reasoning else ""
        return f"({reasoning_rule} {whitespace_rule}){quantifier} ({rule})"

    def _arguments_grammar(self, function: Function) -> Grammar:
        """Return the grammar of a call from its arguments on.

        It ends with any text, because the call's last token may run on into whatever follows.
        """
        call_format = self._reply_format.tool_calls
        closing_text = call_format.after_arguments
        if (
            not closing_text
            and call_format.tagged_arguments
            and not call_format.tagged_arguments.brackets
        ):
            closing_text = call_format.footer  # Nothing else shows where such arguments end.
        builder = self._new_grammar_builder()
        closing_rule = builder.exact_markup(closing_text)
        arguments_rule = builder.arguments_rule(call_format, function)
        return builder.build(
            "tools", f"{OPTIONAL_SPACE} {arguments_rule} {closing_rule} {_ANY_TEXT_RULE}"
        )
