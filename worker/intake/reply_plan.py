"""For one conversation: what binds the reply, and how to read it."""

from collections.abc import Callable
from functools import partial

from worker.engine.job import Constraint
from worker.intake.codec import Codec
from worker.intake.formats import Format
from worker.intake.grammar import GrammarConstraint
from worker.intake.messages import Conversation, Function
from worker.intake.reply_rules import GAP, ReplyRules
from worker.intake.rules import Grammar, grammar_of
from worker.intake.watchers import StrictCalls, ThoughtBudget, call_heads
from worker.replies.pieces import Parser
from worker.replies.reply import Reading, ReplyParser
from worker.replies.schemas import Schema, properties
from worker.replies.shapes import HERMES, ID, Style, dumps
from worker.replies.template import TemplateParser

Compile = Callable[[Grammar], GrammarConstraint]
_PROMPT_END = 24  # tokens, in which a thought may have been opened or closed


class ReplyPlan:
    def __init__(
        self,
        chat: Conversation,
        answer: Format | None,
        codec: Codec,
        style: Style,
        prompt: list[int],
        parsed: bool,
    ) -> None:
        """`answer` is the format asked of a reply that is no call.

        Unless the reply is `parsed`, nothing sets a thought apart, so the format binds at once.
        """
        self._chat, self._answer, self._codec, self._style = chat, answer, codec, style
        self._prompt, self._parsed = prompt, parsed
        self._functions, self._forced = chat.callable_functions()
        self._grammars: dict[str, GrammarConstraint] = {}  # of strict functions, if not bound
        self._bound = self._forced or answer is not None
        thoughts = style.thoughts
        end = codec.decode(prompt[-_PROMPT_END:], keep_special=True).rstrip()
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
        self._markers = {name: i for i, name in codec.special_tokens.items() if name in spelt}
        shipped = getattr(codec.tokenizer, "response_template", None)
        self._by_template = bool(shipped) and not self._bound

    @property
    def shown(self) -> frozenset[int]:
        """The control tokens that the parser must see."""
        return frozenset(
            self._codec.special_tokens if self._by_template else self._markers.values()
        )

    def constraints(self, compile_: Compile, budget: int | None) -> Callable[[], Constraint] | None:
        new: Callable[[], Constraint] | None = None
        if self._bound:
            new = compile_(self._grammar()).copy
        elif strict := [function for function in self._functions if function.strict]:
            self._grammars = {
                function.name: compile_(self._rest_of(function)) for function in strict
            }
            grammars = {f.name: self._grammars.get(f.name) for f in self._functions}
            new = partial(StrictCalls, self._codec, call_heads(self._style), grammars)
        if budget is not None and self._style.thoughts.known:
            return partial(
                ThoughtBudget, self._codec, self._style.thoughts, budget, self._thinking, new
            )
        return new

    def parsers(self, hides_special: bool) -> Callable[[], Parser]:
        codec, functions = self._codec, {f.name: f.parameters or {} for f in self._functions}
        checks = {name: partial(self._fits, name, functions[name]) for name in self._grammars}
        if self._by_template:
            prefix, tools = codec.decode(self._prompt, keep_special=True), self._chat.offered_tools
            inner = partial(codec.tokenizer.get_response_parser, prefix=prefix, tools=tools)
            hidden = set(codec.special_tokens.values() if hides_special else ())
            return lambda: TemplateParser(inner(), functions, checks, hidden)
        reading = Reading(
            functions,
            checks,
            self._thinking,
            self._may_think,
            self._chat.continue_final_message,
            self._bound,
            self._verbatim,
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

    def _grammar(self) -> Grammar:
        style, rules, bodies, own = self._style, ReplyRules(self._markers), [], ""
        if self._functions:
            several = self._chat.parallel_tool_calls is True and not self._chat.names_a_function
            bodies.append(rules.calls(style.calls, self._functions, several))
        field = "tools"
        if self._answer and not self._forced:
            answer = grammar_of(self._answer)
            field, own = answer.field, f"answer: {answer.start}\n{answer.rules}"
            opens = self._parsed and not self._chat.continue_final_message
            opening = style.answer_open if opens else ""
            bodies.append(
                f"{rules.loosely(opening.rstrip() if self._verbatim else opening)} answer"
            )
        start = f"({' | '.join(bodies)})"
        if self._parsed and (self._thinking or self._may_think):
            thought = rules.thought(style.thoughts, self._thinking)
            start = f"({thought} {GAP * (not self._verbatim)}){'?' * self._may_think} {start}"
        return rules.grammar(field, start, own)

    def _rest_of(self, function: Function) -> Grammar:
        """A call from its arguments on. Its last token may go on into whatever follows."""
        calls, rules = self._style.calls, ReplyRules(self._markers)
        tail = rules.text(calls.tail or calls.last * bool(calls.pairs and not calls.pairs.brackets))
        return rules.grammar("tools", f"{GAP} {rules.arguments(calls, function)} {tail} /(?s:.*)/")
