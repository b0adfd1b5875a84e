"""A chat template, and what it takes: found by rendering probe turns, never by its name."""

import copy
import inspect
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, partial
from typing import Any, get_args

from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

from worker.inputs import message_transforms as shaping
from worker.inputs.end_of_turn import find_turn_ends
from worker.inputs.message_transforms import Ids, Turns
from worker.inputs.tool_results import in_call_order
from worker.request_types.json_values import Json
from worker.tool_calls import probes
from worker.tool_calls.format import NAME, ReplyFormat, ToolCallFormat
from worker.tool_calls.infer import infer_reply_format
from worker.tool_calls.schemas import alternatives

_GOES_ON = "\ufdd1 "  # marks the end of a turn that is to be continued
_MARK = "probeturn"  # with a number, it stands for the text of a turn
_MARKS = re.compile(rf"{_MARK}(\d+)x", re.IGNORECASE)
_MOST_SUSPECTS = 8  # each costs a rendering of the whole conversation
_ON_A_TURN = re.compile(r"""\w(\.tools\b|\[['"]tools['"]\])""")


class DroppedTurnError(Exception):
    """The template gave a prompt, but left a turn out of it."""

    def __init__(self, role: str) -> None:
        super().__init__(f"the chat template leaves out a turn with the role {role[:40]!r}")


@dataclass(frozen=True)
class TemplateFeatures:
    functions: bool = False  # it wants the tools as JSON text under that name, and a date
    thought_always: bool = False
    system: bool = True
    late_system: bool = True
    system_before_results: bool = True  # some write it only into a last turn that is the user's
    repeats: bool = True  # of a role
    tools: str | None = "tools"  # the variable that shows them; "" for a field of a system turn
    calls: bool = True  # it writes them
    ids: Ids = "given"
    text_arguments: bool = False
    null_content: bool = False  # beside calls
    several: bool = True
    text_with_calls: bool = True
    results: bool = True


class ChatTemplate:
    def __init__(
        self, source: str, tokens: Json, ends: Collection[str], control_tokens: Collection[str] = ()
    ) -> None:
        """`tokens` are the variables that name special tokens, and `ends` are the EOS tokens.

        `turn_ends` has the further tokens at which a reply stops. `control_tokens` are candidates.
        """
        self.source, self._tokens, self.style = source, tokens, ReplyFormat()
        self._by_metadata = (
            "metadata" in source and "tools" in source and "tool_calls" not in source
        )
        self._habits = TemplateFeatures()
        self._find_habits()
        probe = partial(self._probe, self._habits)
        self.turn_ends = find_turn_ends(probe, control_tokens, ends)
        self.style = infer_reply_format(probe, source, {*ends, *self.turn_ends}, self._habits.calls)
        if self._by_metadata:
            self.style = replace(
                self.style, calls=ToolCallFormat(f"{NAME}\n", None, ""), learnt=True
            )

    def render(self, turns: Turns, tools: list[Json], variables: Json) -> str:
        """Raises what the template does, or DroppedTurnError, if no reshaping helps."""
        turns = in_call_order(turns)
        goes_on = variables.get("continue_final_message")
        if goes_on:
            turns = [*turns[:-1], {**turns[-1], "content": turns[-1]["content"] + _GOES_ON}]
        errors = []
        for habits, own_turns, own_tools in self._attempts(turns, tools):
            try:
                render = partial(self._render, habits, tools=own_tools, variables=variables)
                text = render(own_turns)
                _require_every_turn(render, own_turns, text)
                break
            except Exception as error:
                errors.append(error)
        else:
            raise errors[0]
        if not goes_on:
            return text
        before, found, after = text.rpartition(_GOES_ON[0])
        if not found:
            raise ValueError("it does not write the last turn")
        return before if after.startswith(" ") else before.rstrip()  # as the template trims turns

    def _attempts(
        self, turns: Turns, tools: list[Json]
    ) -> Iterator[tuple[TemplateFeatures, Turns, list[Json]]]:
        yield self._habits, turns, tools
        yield self._habits, turns, _filled(tools)
        tidy = replace(self._habits, repeats=False)
        yield tidy, turns, _filled(tools)
        plain = [{k: v for k, v in t.items() if k not in shaping.THOUGHT_FIELDS} for t in turns]
        yield tidy, plain, _filled(tools)
        yield replace(tidy, calls=False, results=False), plain, _filled(tools)  # a call was cut off
        yield replace(tidy, system=False), plain, _filled(tools)  # it drops one in some places
        if tools:  # a schema may be more than its macros can write
            yield replace(tidy, tools=None), plain, tools

    def _render(
        self, habits: TemplateFeatures, turns: Turns, tools: list[Json], variables: Json
    ) -> str:
        turns, given = self._shaped(habits, turns), dict[str, Any](tools=None, documents=None)
        if habits.functions:
            given |= {"tools": [], "functions": json.dumps(tools), "datetime": str(date.today())}
        if tools and habits.tools is None:
            turns = shaping.describe_tools(turns, tools, self.style.calls)
        elif tools and habits.tools:
            given[habits.tools] = tools
        elif tools:
            turns = [{"role": "system", "content": "", "tools": tools}, *turns]
        given = copy.deepcopy({**given, "messages": turns})  # a template may change them
        return str(_compiled(self.source).render({**self._tokens, **variables, **given}))

    def _shaped(self, habits: TemplateFeatures, turns: Turns) -> Turns:
        def each(change: Callable[[Json], Turns]) -> Turns:
            return [new for turn in turns for new in change(turn)]

        systems = [i for i, turn in enumerate(turns) if turn["role"] in shaping.SYSTEM_ROLES]
        shows = habits.system and (habits.system_before_results or turns[-1]["role"] != "tool")
        if (systems and not shows) or (any(systems) and not habits.late_system):
            turns = shaping.tidied(turns, shows)
        turns = shaping.with_ids(turns, habits.ids)
        if self._by_metadata:
            turns = each(shaping.calls_as_metadata)
        elif not habits.calls:
            turns = each(partial(shaping.calls_as_text, calls=self.style.calls))
        turns = turns if habits.several else shaping.one_call_at_a_time(turns)
        turns = turns if habits.text_with_calls else each(shaping.text_before_calls)
        turns = turns if habits.results else list(map(shaping.result_as_text, turns))
        turns = list(map(shaping.with_text_arguments, turns)) if habits.text_arguments else turns
        turns = turns if habits.repeats else shaping.tidied(turns, shows)
        if habits.null_content:
            turns = [
                {**t, "content": t["content"] or None} if "tool_calls" in t else t for t in turns
            ]
        return [shaping.with_thoughts(turn, habits.thought_always) for turn in turns]

    def _probe(
        self, habits: TemplateFeatures, turns: Turns, tools: bool = True, **variables: object
    ) -> str:
        try:
            return self._render(habits, turns, [probes.TOOL] * tools, variables)
        except Exception:
            return ""

    def _find_habits(self) -> None:
        ask, said = probes.ASK, probes.said

        def settle(turns: Turns, wanted: list[str], *choices: Json, tools: bool = True) -> bool:
            """Take the first choice under which the texts show; the last, if there is none."""
            start = self._habits
            for choice in choices:
                self._habits = replace(start, **choice)
                text = self._probe(self._habits, turns, tools, add_generation_prompt=True)
                if turns[0] is ask and turns[1:]:  # past the tools, which have the same words
                    text = text.partition(probes.QUESTION)[2]
                is_python = f"{{'{probes.KEYS[0]}': '" in text  # it printed what should be JSON
                if all(one in text for one in wanted) and not is_python:
                    return True
            return False

        settle([ask], [probes.QUESTION], {}, {"functions": True}, {}, tools=False)
        places = ["tools", *[""] * bool(_ON_A_TURN.search(self.source)), "xml_tools", None]
        settle([ask], [probes.FUNCTION], *({"tools": place} for place in places))
        settle([ask, said(probes.ANSWER), ask], [probes.ANSWER], {}, {"thought_always": True}, {})
        system = {"role": "system", "content": probes.THOUGHT}
        settle([system, ask], [probes.THOUGHT], {}, {"system": False})
        early = {**system, "content": probes.RESULT}
        late = [early, ask, said(probes.ANSWER), system, ask]
        settle(late, [probes.THOUGHT, probes.RESULT], {}, {"late_system": False})

        ways = [
            {"ids": ids, "text_arguments": text, "null_content": null, "results": results}
            for results, ids, text, null in itertools.product(
                (True, False), get_args(Ids), (False, True), (False, True)
            )
        ]
        wanted = [probes.FUNCTION, probes.WORDS[0], probes.RESULT]
        if "tool_calls" in self.source:
            settle(probes.history(1), wanted, *ways, {})
        else:
            # One that knows nothing of tools may still echo any role.
            own_role = self._habits.tools or re.search(r"""["']tool["']""", self.source)
            choices = [{"calls": False, "results": r} for r in [True] * bool(own_role) + [False]]
            settle(probes.history(1), wanted, *choices)
        settle(probes.history(2), [*probes.WORDS], {}, {"several": False}, {})
        with_system = [system, *probes.history(1)]
        settle(with_system, [probes.THOUGHT], {}, {"system_before_results": False}, {})
        with_text = probes.history(1, probes.ANSWER)
        settle(with_text, [probes.ANSWER, *wanted], {}, {"text_with_calls": False}, {})


def _require_every_turn(render: Callable[[Turns], str], turns: Turns, text: str) -> None:
    """Raise DroppedTurnError if `text`, which `render` made of the turns, lacks one of them.

    Templates trim and escape a turn's text, so it cannot be searched for. The turns are rendered
    again with a mark in place of each text.
    """
    marked = [_marked(turn, index) for index, turn in enumerate(turns)]

    def render_or_nothing(changed: Turns) -> str | None:
        try:
            return render(changed)
        except Exception:  # it parses the texts, and a mark is not what it expects
            return None

    shown = set(map(int, _MARKS.findall(render_or_nothing(marked) or "")))
    suspects: dict[str, int] = {}  # the first turn of each role whose mark is missing
    for index, turn in enumerate(turns):
        if index not in shown and marked[index] != turn:
            suspects.setdefault(turn["role"], index)
    # A template that rewrites a text loses its mark too, but its prompt depends on that text.
    for role, index in itertools.islice(suspects.items(), _MOST_SUSPECTS):
        if render_or_nothing([*turns[:index], marked[index], *turns[index + 1 :]]) == text:
            raise DroppedTurnError(role)


def _marked(turn: Json, index: int) -> Json:
    """Return the turn with a mark in place of its text and of its first call's arguments."""
    mark = f"{_MARK}{index}x"
    marked = {**turn, "content": mark} if turn["content"].strip() else dict(turn)
    if calls := turn.get("tool_calls"):
        function = {**calls[0]["function"], "arguments": {probes.KEYS[0]: mark}}
        marked["tool_calls"] = [{**calls[0], "function": function}, *calls[1:]]
    return marked


def _filled(tools: list[Json]) -> list[Json]:
    """With all that templates take for granted."""
    filled = []
    for tool in tools:
        function = {"description": "", **tool["function"]}
        parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
        if isinstance(each := parameters["properties"], dict):
            parameters["properties"] = {
                key: {"description": "", "type": _first_type(one, parameters), **one}
                if isinstance(one, dict)
                else one
                for key, one in each.items()
            }
        filled.append({**tool, "function": {**function, "parameters": parameters}})
    return filled


def _first_type(schema: Json, root: Json) -> object:
    return next((one["type"] for one in alternatives(schema, root) if "type" in one), "string")


@cache
def _compiled(source: str) -> Any:
    """In transformers' sandbox, with two things that templates written for other engines need."""
    environment = _compile_jinja_template("").environment.overlay()
    environment.is_safe_attribute = partial(SandboxedEnvironment.is_safe_attribute, environment)
    to_json = environment.filters["tojson"]

    def listing(value: object, *args: object, **kwargs: object) -> object:
        return to_json(list(value) if inspect.isgenerator(value) else value, *args, **kwargs)

    environment.filters = {**environment.filters, "tojson": listing}
    return environment.from_string(source)
