"""For one conversation: what binds the reply, and how to read it."""

from collections.abc import Callable
from functools import partial

from worker.request_types.messages import Conversation, Function
from worker.request_types.output_formats import OutputFormat
from worker.sampling.constraint import Constraint
from worker.structured.compiler import GrammarCompiler
from worker.structured.grammar import GrammarConstraint
from worker.structured.rules import Grammar, grammar_of
from worker.tokenizer import Tokenizer
from worker.tool_calls.call_or_answer import CallOrAnswer, call_starts
from worker.tool_calls.deltas import Parser
from worker.tool_calls.format import HERMES, ID, ReplyFormat, ToolCallFormat, dumps
from worker.tool_calls.grammar import GAP, ReplyGrammar
from worker.tool_calls.parser import ParserOptions, ReplyParser
from worker.tool_calls.reasoning_tracker import ReasoningTracker
from worker.tool_calls.response_template import TemplateParser
from worker.tool_calls.schemas import Schema, properties
from worker.tool_calls.toolset import Toolset
from worker.tool_calls.triggers import ReasoningBudget, StrictCallTrigger, call_heads

_PROMPT_END = 24  # tokens, in which a thought may have been opened or closed


class ReplyPlan:
    def __init__(
        self,
        chat: Conversation,
        answer: OutputFormat | None,
        tokenizer: Tokenizer,
        style: ReplyFormat,
        prompt: list[int],
        parsed: bool,
        compiler: GrammarCompiler,
    ) -> None:
        """`answer` is the format asked of a reply that is no call.

        Unless the reply is `parsed`, nothing sets a thought apart, so the format binds at once.
        """
        self._chat, self._answer, self._tokenizer, self._style = chat, answer, tokenizer, style
        self._prompt, self._parsed = prompt, parsed
        self._compiler = compiler
        self._functions, self._forced = chat.callable_functions()
        self._grammars: dict[str, GrammarConstraint] = {}  # of strict functions, if not bound
        self._bound = self._forced or answer is not None
        thoughts = style.thoughts
        end = tokenizer.decode(prompt[-_PROMPT_END:], keep_special=True).rstrip()
        self._thinking = end.endswith(thoughts.open.strip())
        self._may_think = not end.endswith(thoughts.close.strip())
        if chat.continue_final_message and chat.messages:
            self._thinking = thoughts.are_open(chat.messages[-1].content or "")
            self._may_think = False
        if self._bound:
            self._may_think = self._may_think and thoughts.known and not self._thinking

        texts = [thoughts.open, thoughts.close, style.answer_open, style.answer_close]
        if self._functions:
            texts += [*style.calls.texts, *HERMES.texts, "<|python_tag|>"]
        spelt = " ".join(texts)
        self._markers = {name: i for i, name in tokenizer.special_tokens.items() if name in spelt}
        shipped = getattr(tokenizer.hf_tokenizer, "response_template", None)
        self._by_template = bool(shipped) and not self._bound

    @property
    def shown(self) -> frozenset[int]:
        """The control tokens that the parser must see."""
        return frozenset(
            self._tokenizer.special_tokens if self._by_template else self._markers.values()
        )

    def constraints(self, budget: int | None) -> Callable[[], Constraint] | None:
        """Compile what binds the reply, and return a factory of one constraint for each sequence.

        `budget` is the number of tokens after which a thought is closed.
        """
        new_inner = self._bound_reply() if self._bound else self._strict_calls()
        thoughts = self._style.thoughts
        if budget is None or not thoughts.known:
            return new_inner
        closing = self._tokenizer.encode_continuation(thoughts.close.strip())

        def new_budget() -> Constraint:
            inner = new_inner() if new_inner else Constraint()
            return ReasoningBudget(self._tokenizer, self._new_tracker(), closing, budget, inner)

        return new_budget

    def parsers(self, hides_special: bool) -> Callable[[], Parser]:
        tokenizer, functions = (
            self._tokenizer,
            {f.name: f.parameters or {} for f in self._functions},
        )
        checks = {name: partial(self._fits, name, functions[name]) for name in self._grammars}
        # A client that has ruled a tool out must not get a call to it, which it might run.
        withheld = frozenset(tool.function.name for tool in self._chat.tools) - functions.keys()
        if self._by_template:
            prefix, tools = (
                tokenizer.decode(self._prompt, keep_special=True),
                self._chat.offered_tools,
            )
            inner = partial(tokenizer.hf_tokenizer.get_response_parser, prefix=prefix, tools=tools)
            hidden = set(tokenizer.special_tokens.values() if hides_special else ())
            return lambda: TemplateParser(inner(), Toolset(functions, checks, withheld), hidden)
        reading = ParserOptions(
            functions,
            checks,
            self._thinking,
            self._may_think,
            self._chat.continue_final_message,
            self._bound,
            self._verbatim,
            withheld,
        )
        return partial(ReplyParser, self._style, reading)

    def _fits(self, name: str, parameters: Schema, arguments: Schema) -> bool:
        """For a call that came in another form than the one that is watched for."""
        calls, grammar = self._style.calls, self._grammars[name].copy()
        ordered = {key: arguments[key] for key in properties(parameters) if key in arguments}
        text = (calls.pairs.write if calls.pairs else dumps)(ordered | arguments) + calls.last
        return grammar.follows(text.replace(ID, "0").encode(errors="replace")) and grammar.satisfied

    @property
    def _verbatim(self) -> bool:
        return self._answer is not None and self._answer.kind != "schema" and not self._forced

    def _new_tracker(self) -> ReasoningTracker:
        if not self._parsed:
            return ReasoningTracker(self._style.thoughts, opened=False, may_open=False)
        return ReasoningTracker(self._style.thoughts, self._thinking, self._may_think)

    def _new_rules(self) -> ReplyGrammar:
        return ReplyGrammar(self._markers, self._compiler.is_valid)

    def _strict_calls(self) -> Callable[[], Constraint] | None:
        for function in self._functions:
            if function.strict:
                self._grammars[function.name] = self._compiler.compile(self._rest_of(function))
        if not self._grammars:
            return None
        grammars = {f.name: self._grammars.get(f.name) for f in self._functions}
        return partial(StrictCallTrigger, self._tokenizer, call_heads(self._style), grammars)

    def _bound_reply(self) -> Callable[[], Constraint]:
        compile_ = self._compiler.compile
        if self._forced or self._answer is None:
            return compile_(self._calls_grammar()[1]).copy
        answer = compile_(self._answer_grammar(self._answer))
        if not self._functions:
            return answer.copy
        form, grammar = self._calls_grammar()
        calls = compile_(grammar)
        end = compile_(Grammar("tools", '""'))
        starts = call_starts(form, self._style)
        return lambda: CallOrAnswer(
            self._tokenizer, starts, self._new_tracker(), calls, answer, end
        )

    def _calls_grammar(self) -> tuple[ToolCallFormat, Grammar]:
        """Return the form that calls are held to, and the grammar of a reply that makes them."""
        rules = self._new_rules()
        several = self._chat.parallel_tool_calls is True and not self._chat.names_a_function
        form, calls = rules.calls(self._style.calls, self._functions, several, self._forced)
        return form, rules.grammar("tools", self._after_thought(rules, calls))

    def _answer_grammar(self, wanted: OutputFormat) -> Grammar:
        rules = self._new_rules()
        answer = grammar_of(wanted, self._compiler.is_valid)
        opening = ""
        if self._parsed and not self._chat.continue_final_message:
            opening = self._style.answer_open
        if self._verbatim:
            opening = opening.rstrip()
        start = self._after_thought(rules, f"{rules.loosely(opening)} answer")
        return rules.grammar(answer.field, start, f"answer: {answer.start}\n{answer.rules}")

    def _after_thought(self, rules: ReplyGrammar, body: str) -> str:
        if not self._parsed or not (self._thinking or self._may_think):
            return body
        thought = rules.thought(self._style.thoughts, self._thinking)
        gap = "" if self._verbatim else GAP
        optional = "?" if self._may_think else ""
        return f"({thought} {gap}){optional} ({body})"

    def _rest_of(self, function: Function) -> Grammar:
        """A call from its arguments on. Its last token may go on into whatever follows."""
        calls, rules = self._style.calls, self._new_rules()
        tail = rules.text(calls.tail or calls.last * bool(calls.pairs and not calls.pairs.brackets))
        return rules.grammar("tools", f"{GAP} {rules.arguments(calls, function)} {tail} /(?s:.*)/")
