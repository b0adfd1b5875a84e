"""Reshaping a conversation for a template that would refuse or drop some of it."""

import hashlib
from collections import deque
from typing import Literal

from worker.request_types.json_values import Json
from worker.tool_calls.format import ToolCallFormat, dumps

Turns = list[Json]
Ids = Literal["given", "short", "named"]

SYSTEM_ROLES = ("system", "developer")
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")


def with_instruction(turns: Turns, text: str) -> Turns:
    """At the start, which later requests repeat."""
    if turns[0]["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": text}, *turns]
    return [{**turns[0], "content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]


def describe_tools(turns: Turns, tools: list[Json], calls: ToolCallFormat) -> Turns:
    """In the first turn, which any template writes."""
    listing = "\n".join(dumps(tool["function"]) for tool in tools)
    example = calls.write([("<its name>", {"<a parameter>": "<its value>"})]).strip()
    text = f"These functions are available:\n{listing}\n\nTo call one, reply with\n{example}"
    return [{**turns[0], "content": f"{text}\n\n{turns[0]['content']}"}, *turns[1:]]


def with_thoughts(turn: Json, always: bool) -> Json:
    """Each template has its own name for the field."""
    given = (turn[name] for name in THOUGHT_FIELDS if isinstance(turn.get(name), str))
    thought = next(given, "" if always and turn["role"] == "assistant" else None)
    return turn if thought is None else dict.fromkeys(THOUGHT_FIELDS, thought) | turn


def with_ids(turns: Turns, style: Ids) -> Turns:
    """Give each call an id of this style, and each result its call's id and function name.

    The results must be in the order of the calls.
    """
    shaped: Turns = []
    waiting: deque[Json] = deque()
    count = 0
    for turn in turns:
        if calls := turn.get("tool_calls"):
            ambiguous = len({call["id"] for call in calls}) < len(calls)
            own_style = "short" if ambiguous and style == "given" else style
            calls = [{**c, "id": _id(c, count + n, own_style)} for n, c in enumerate(calls)]
            turn = {**turn, "tool_calls": calls}
            waiting = deque(calls)
            count += len(calls)
        elif turn["role"] == "tool" and waiting:
            call = waiting.popleft()
            turn = {"name": call["function"]["name"], **turn, "tool_call_id": call["id"]}
        shaped.append(turn)
    return shaped


def _id(call: Json, number: int, style: Ids) -> str:
    if style == "named":
        return f"functions.{call['function']['name']}:{number}"
    short = hashlib.blake2b(f"{number} {call['id']}".encode()).hexdigest()[:9]
    return str(call["id"]) if style == "given" and call["id"] else short


def one_call_at_a_time(turns: Turns) -> Turns:
    """Give each call a turn of its own, just before its result."""
    shaped: Turns = []
    later: deque[Json] = deque()
    for turn in turns:
        if calls := turn.get("tool_calls"):
            shaped += later
            shaped.append({**turn, "tool_calls": calls[:1]})
            later = deque(
                {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]
            )
            continue
        shaped.append(turn)
        if turn["role"] == "tool" and later:
            shaped.append(later.popleft())
    return [*shaped, *later]


def text_before_calls(turn: Json) -> Turns:
    if not (turn.get("tool_calls") and turn["content"]):
        return [turn]
    return [{"role": "assistant", "content": turn["content"]}, {**turn, "content": ""}]


def with_text_arguments(turn: Json) -> Json:
    def spelt(function: Json) -> Json:
        given = function["arguments"]
        return {**function, "arguments": given if isinstance(given, str) else dumps(given)}

    calls = [{**call, "function": spelt(call["function"])} for call in turn.get("tool_calls", ())]
    return {**turn, "tool_calls": calls} if calls else turn


def calls_as_text(turn: Json, calls: ToolCallFormat) -> Turns:
    if not (own := [call["function"] for call in turn.get("tool_calls", ())]):
        return [turn]
    texts = [turn["content"], calls.write([(c["name"], c["arguments"]) for c in own])]
    return [{"role": "assistant", "content": "\n".join(filter(None, texts))}]


def calls_as_metadata(turn: Json) -> Turns:
    """GLM-4's way: the function's name, a line break, its arguments; then an observation."""
    if not (own := [call["function"] for call in turn.get("tool_calls", ())]):
        return [{**turn, "role": "observation"} if turn["role"] == "tool" else turn]
    said = [{"role": "assistant", "content": turn["content"]}] * bool(turn["content"])
    return said + [
        {"role": "assistant", "metadata": c["name"], "content": dumps(c["arguments"])} for c in own
    ]


def result_as_text(turn: Json) -> Json:
    result = f"<tool_response>\n{turn['content']}\n</tool_response>"
    return {"role": "user", "content": result} if turn["role"] == "tool" else turn


def tidied(turns: Turns, with_system: bool) -> Turns:
    """At most one system turn, at the start, and no two plain turns of a role in a row."""
    runs: list[Turns] = []
    for turn in turns:
        leads = with_system and all(run[0]["role"] == "system" for run in runs[:2])
        if turn["role"] in SYSTEM_ROLES:
            turn = {**turn, "role": "system" if leads else "user"}
        last = runs[-1][-1] if runs else {}
        if last.get("role") == turn["role"] != "tool" and not last.get("tool_calls"):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [{**run[-1], "content": "\n\n".join(t["content"] for t in run)} for run in runs]
