"""Tools and tool calls as plain text, for chat templates that would drop them."""

import json

from worker.intake.json_values import Json
from worker.intake.legacy_chat import Turns
from worker.replies.calls import CALL_CLOSE, CALL_OPEN


def names_calls_in_metadata(template: str) -> bool:
    """GLM-4's way: the function's name, a line break, its arguments; then an observation."""
    return "metadata" in template and "tools" in template and "tool_calls" not in template


def describe_tools(turns: Turns, tools: list[Json]) -> Turns:
    """Lists the tools in the first turn, which any template writes."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = (
        f"These functions are available:\n{listing}\n\nTo call one, reply with\n"
        f'{CALL_OPEN}\n{{"name": <its name>, "arguments": <a JSON object>}}\n{CALL_CLOSE}'
    )
    return [{**turns[0], "content": f"{text}\n\n{turns[0]['content']}"}, *turns[1:]]


def spell_out_calls(turns: Turns, template: str) -> Turns:
    by_metadata = names_calls_in_metadata(template)
    spelt: Turns = []
    for turn in turns:
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        if turn["role"] == "tool" and by_metadata:
            spelt.append({**turn, "role": "observation"})
        elif turn["role"] == "tool":
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            spelt.append({"role": "user", "content": result})
        elif calls and by_metadata:
            spelt += [{"role": "assistant", "content": turn["content"]}] * bool(turn["content"])
            spelt += [
                {"role": "assistant", "metadata": c["name"], "content": _json(c["arguments"])}
                for c in calls
            ]
        elif calls:
            texts = [turn["content"], *(f"{CALL_OPEN}\n{_json(c)}\n{CALL_CLOSE}" for c in calls)]
            spelt.append({"role": "assistant", "content": "\n".join(filter(None, texts))})
        else:
            spelt.append(turn)
    return spelt


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
