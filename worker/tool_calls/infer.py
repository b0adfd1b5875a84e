"""Learning a model's style from the way that its template writes past replies."""

import json
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import replace

from worker.request_types.json_values import Json
from worker.tool_calls.deltas import ArgumentsDelta
from worker.tool_calls.format import (
    HERMES,
    ID,
    KEY,
    NAME,
    ReasoningFormat,
    ReplyFormat,
    TaggedArgumentsFormat,
    ToolCallFormat,
    atoms,
    is_tag,
    json_type,
    pattern,
    shared_end,
    shared_start,
)
from worker.tool_calls.parser import ParserOptions, ReplyParser
from worker.tool_calls.probes import (
    ANSWER,
    ASK,
    CALL_ID,
    FUNCTION,
    KEYS,
    QUESTION,
    THOUGHT,
    WORDS,
    said,
)
from worker.tool_calls.text_stream import MalformedError, Text, finished
from worker.tool_calls.values import Literal

log = logging.getLogger(__name__)

_THINKING = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
_OTHER_TYPES: dict[str, tuple[object, str]] = {  # a value, and where its text starts
    "number": (31415, "31415"),
    "boolean": (True, "[tT]rue(?![\"'])"),
    "array": ([31415], r"\[\s*31415"),
    "object": ({"k": 31415}, r"""\{\s*["']?k"""),
}
_IDS = re.compile(rf"{CALL_ID}\d|\b[0-9a-f]{{9}}\b|(?<![\w.])\d+\b")
_UNQUOTED = re.compile(rf"\({KEYS[0]}(\s*=\s*){WORDS[0]}\)")
_ONE, _OTHER = {KEYS[0]: WORDS[0]}, {KEYS[0]: WORDS[1]}
# Forms that models write and their templates do not, by what such a template has in it.
_UNWRITTEN = {
    "<|tool_call|>": ToolCallFormat(
        f'<|tool_call|>[{{"name": "{NAME}", "arguments": ',
        f'}}, {{"name": "{NAME}", "arguments": ',
        "}]",
    ),
    "<|tool_list_start|>": ToolCallFormat(
        f"<|tool_call_start|>[{NAME}",
        f", {NAME}",
        "]<|tool_call_end|>",
        TaggedArgumentsFormat("", ", ", {"number": "="}, brackets="()", quote='"'),
    ),
}
_ON_A_CHANNEL = tuple(
    f"<|channel|>commentary to=functions.{NAME}{kind}<|message|>"
    for kind in (" <|constrain|>json", " json", "")
)


def infer_reply_format(
    render: Callable[..., str], source: str, ends: Collection[str], calls: bool
) -> ReplyFormat:
    """`render` gives nothing for turns that the template refuses. It may write no `calls`."""
    replies = _Replies(render, ends, calls, {})
    style = _around_answer(replies, source)
    if not style.thoughts.known or not replies.has_thoughts:
        thinking = _Replies(render, ends, calls, _THINKING)
        style = _around_answer(thinking, source) if thinking.has_thoughts else style
    if calls:
        try:
            found = _calls(replies, style)
            if "<|channel|>commentary" in found.head:
                found = replace(found, other_heads=found.other_heads + _ON_A_CHANNEL)
            return _proven(replace(style, calls=found, learnt=True), replies)
        except (MalformedError, ValueError, IndexError):
            log.warning("Cannot follow how the chat template writes tool calls")
    own = next((form for mark, form in _UNWRITTEN.items() if mark in source), HERMES)
    return replace(style, calls=own, learnt=own is not HERMES)


class _Replies:
    """What a template writes for a reply to the question, from where a model would start."""

    def __init__(
        self, render: Callable[..., str], ends: Collection[str], calls: bool, variables: Json
    ) -> None:
        self._render, self._ends, self._variables, self._start = render, ends, variables, ""
        prompt = self._after_question([ASK], True)
        turns = [said(ANSWER), said(ANSWER, thought=THOUGHT), *[said("", _ONE)] * calls]
        self._start = shared_start(prompt, *filter(None, map(self.of, turns)))
        self.opened = prompt[len(self._start) :]  # what the prompt adds, such as a thought's start
        if self.cut(self.opened) != self.opened:  # it has a turn of its own before the reply's
            self._start, self.opened = self._start + atoms(prompt)[-1], ""
        self.thought_and_call = self.of(said("", _ONE, thought=THOUGHT)) if calls else ""
        self.thought_and_answer = self.of(turns[1])
        self.has_thoughts = THOUGHT in self.thought_and_call + self.thought_and_answer

    def of(self, turn: Json) -> str:
        text = self._after_question([ASK, turn], False)
        return text[len(shared_start(text, self._start)) :]

    def opening(self, close: str) -> str:
        """Of a thought that the prompt opens."""
        if self.opened.strip() and close.strip() not in self.opened:
            return self.opened
        each = atoms(self._start.rstrip())
        ends = ("".join(each[-count:]) for count in range(1, len(each) + 1))
        return next((end for end in ends if not close.rstrip().endswith(end)), "")

    def cut(self, piece: str) -> str:
        """Up to the token that ends a reply."""
        return piece[: min((piece.find(end) for end in self._ends if end in piece), default=None)]

    def _after_question(self, turns: list[Json], opens: bool) -> str:
        text = self._render(turns, add_generation_prompt=opens, **self._variables)
        return text.rpartition(QUESTION)[2]


def _around_answer(replies: _Replies, source: str) -> ReplyFormat:
    opening, found, closing = replies.of(said(ANSWER)).partition(ANSWER)
    thoughts = _thoughts(replies, opening) if replies.has_thoughts else None
    if thoughts is None:
        thoughts = (
            ReasoningFormat("[THINK]", "[/THINK]") if "[THINK]" in source else ReasoningFormat()
        )
        thoughts = replace(thoughts, known=thoughts.close in source or thoughts.open in source)
    opening = _past_thoughts(opening, thoughts) if found else ""
    close = replies.cut(closing)
    is_wrapped = (opening.strip() or close != closing) and is_tag(atoms(close.lstrip() or " ")[0])
    return ReplyFormat(HERMES, thoughts, opening, close if is_wrapped else "")


def _thoughts(replies: _Replies, plain: str) -> ReasoningFormat | None:
    """`plain` is what comes before an answer that has no thought."""
    opening, found, to_answer = replies.thought_and_answer.partition(THOUGHT)
    before_call, with_call, to_call = replies.thought_and_call.partition(THOUGHT)
    if found:
        close = to_answer = to_answer.partition(ANSWER)[0].rstrip()
        close = close.removesuffix(shared_end(plain.rstrip(), close))  # what opens any answer
        if not close.strip():  # it writes an empty thought too
            close = shared_start(to_answer, to_call) if with_call else ""
            close = close if close.strip() else to_answer
    else:
        opening, close = before_call, to_call.partition(FUNCTION)[0]
        head = replies.of(said("", _ONE)).partition(FUNCTION)[0]
        close = close.removesuffix(shared_end(head, close)).strip() or atoms(close.lstrip())[0]
    if not opening.strip():
        opening = replies.opening(close)
    return (
        ReasoningFormat(opening, close, known=True) if close.strip() and opening.strip() else None
    )


def _past_thoughts(text: str, thoughts: ReasoningFormat) -> str:
    """Without the empty thought that it may start with."""
    for marker in (thoughts.open, thoughts.close):
        if match := pattern(marker).match(text):
            text = text[match.end() :].lstrip()
    return text


def _calls(replies: _Replies, style: ReplyFormat) -> ToolCallFormat:
    def written(*arguments: Json, content: str = "") -> str:
        text = _past_thoughts(replies.of(said(content, *arguments)), style.thoughts)
        return text.rpartition(ANSWER)[2].replace(FUNCTION, NAME)

    one = written(_ONE)
    start, end, pairs = _literal(one) or _tagged(written)
    if pairs and pairs.brackets == "()":
        pairs = replace(pairs, quotes_all=f"{pairs.quote}31415" in written({KEYS[0]: 31415}))
    head, last = _holes(one[:start]), _holes(replies.cut(one[end:])).rstrip()
    if NAME not in head or NAME in last:
        raise ValueError
    arguments, two, following = one[start:end], written(_ONE, _OTHER), None
    if arguments in two and (second := arguments.replace(*WORDS)) in two:
        between = two[two.index(arguments) + len(arguments) : two.index(second)]
        following = _holes(between) if NAME in between and replies.cut(between) == between else None
        ending = _holes(replies.cut(two.partition(second)[2])).rstrip()
        last = ending if following and ending.startswith(last) else last
    after_text = written(_ONE, content=ANSWER).partition(arguments)[0]
    others = (_holes(after_text),) if NAME in after_text and WORDS[0] not in after_text else ()
    return ToolCallFormat(head, following, last, pairs, others)


def _holes(piece: str) -> str:
    return _IDS.sub(ID, piece)


def _literal(text: str) -> tuple[int, int, TaggedArgumentsFormat | None] | None:
    """Where the arguments lie, if they are one value in JSON, in Python or in something like."""
    form = rf"""([{{(])\s*(["']?){KEYS[0]}\2(\s*[:=]\s*)(\S+?){WORDS[0]}"""
    if unquoted := _UNQUOTED.search(text):
        # The template drops a string's quotes. The model writes Python, which has them.
        return *unquoted.span(), TaggedArgumentsFormat(
            "", ", ", {"number": unquoted[1]}, brackets="()", quote='"'
        )
    if not (match := re.search(form, text)):
        return None
    bracket, is_json, assigns, quote = match.groups()
    rest = Text(text[match.start() :])
    finished(Literal(rest, lambda _: None, quote=quote).arguments(bracket))
    comma, brackets = (", ", "()") if bracket == "(" else (",", "{}")
    pairs = TaggedArgumentsFormat("", comma, {"number": assigns}, brackets=brackets, quote=quote)
    return match.start(), match.start() + rest.at, None if is_json else pairs


def _tagged(written: Callable[..., str]) -> tuple[int, int, TaggedArgumentsFormat]:
    one, both = written(_ONE), written(dict(zip(KEYS, WORDS, strict=True)))
    key_at, value_at = one.index(KEYS[0]), one.index(WORDS[0])
    name_end, value_end = one.rindex(NAME, 0, key_at) + 1, value_at + len(WORDS[0])
    without = written({}).rpartition(NAME)[2]
    start = name_end + len(shared_start(one[name_end:key_at], without))
    between = both[both.index(WORDS[0]) + len(WORDS[0]) : both.index(KEYS[1])]
    close = shared_start(between, one[value_end:])
    to_value = {"string": one[key_at + len(KEYS[0]) : value_at]}
    if KEYS[0] in close and (nested := _nested(written, close, between, to_value["string"])):
        own_close = nested.close.replace(KEY, KEYS[0])
        return key_at - len(nested.first), value_end + len(own_close), nested
    for kind, (value, spelt) in _OTHER_TYPES.items():
        match = re.search(f"{KEYS[0]}(.*?){spelt}", written({KEYS[0]: value}), re.DOTALL)
        to_value[kind] = match[1] if match else to_value["string"]
    if not close.strip() or not to_value["string"].strip():
        raise ValueError
    pairs = TaggedArgumentsFormat(
        one[start:key_at], between[len(close) :], to_value, close.replace(KEYS[0], KEY)
    )
    awkward = written({KEYS[0]: f"{WORDS[0]}\n<&>{WORDS[1]}"})
    guard = (
        awkward[value_at:].partition(WORDS[0])[0],
        awkward.partition(WORDS[1])[2].partition(close)[0],
    )
    return start, value_end + len(close), replace(pairs, guard=guard) if all(guard) else pairs


def _nested(
    written: Callable[..., str], close: str, between: str, to_value: str
) -> TaggedArgumentsFormat | None:
    """Return the form in which a key names its own tags, if lists and objects are such tags too."""
    parts = atoms(close)
    named = max(index for index, part in enumerate(parts) if KEYS[0] in part)
    close = "".join(parts[: named + 1])  # what follows it opens the next tag
    opening = between[len(close) :]
    item = rf"{re.escape(opening)}([\w-]+){re.escape(to_value)}{WORDS[0]}"
    if not (match := re.search(item, written({KEYS[0]: [WORDS[0]]}))):
        return None
    close = close.replace(KEYS[0], KEY)
    return TaggedArgumentsFormat(opening, opening, {"number": to_value}, close, item=match[1])


def _proven(style: ReplyFormat, replies: _Replies) -> ReplyFormat:
    """It must read back a call that the template writes, with values of each type."""
    values = ["0042 a", 7, False, [1.5, "b"], {"c": 2}]
    arguments = {f"key{n}": value for n, value in enumerate(values)}
    types = {key: {"type": json_type(value)} for key, value in arguments.items()}
    parser = ReplyParser(style, ParserOptions({FUNCTION: {"properties": types}}))
    shown = arguments
    pairs = style.calls.pairs
    if pairs and pairs.brackets == "()" and _UNQUOTED.search(replies.of(said("", _ONE))):
        shown = {key: repr(value) for key, value in arguments.items()}  # it adds no quotes itself
    pieces = parser.feed(replies.of(said("", shown))) + parser.finish()
    if json.loads("".join(p for p in pieces if isinstance(p, ArgumentsDelta))) != arguments:
        raise ValueError
    return style
