"""Turns whose every part can be found again in what a template makes of them."""

from worker.request_types.json_values import Json

QUESTION, ANSWER, THOUGHT, RESULT = "probequestion", "probeanswer", "probethought", "proberesult"
FUNCTION, CALL_ID = "probefunction", "probecallidentifier"
KEYS, WORDS = ("probekeya", "probekeyb"), ("probewordx", "probewordy")

ASK: Json = {"role": "user", "content": QUESTION}
_PROPERTIES = {key: {"type": "string", "description": "Any."} for key in KEYS}
TOOL: Json = {
    "type": "function",
    "function": {
        "name": FUNCTION,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
    },
}


def said(content: str = "", *arguments: Json, thought: str | None = None) -> Json:
    """A reply, with a call for each set of arguments."""
    calls = [
        {
            "id": f"{CALL_ID}{n}",
            "type": "function",
            "function": {"name": FUNCTION, "arguments": one},
        }
        for n, one in enumerate(arguments)
    ]
    turn = {"role": "assistant", "content": content, "tool_calls": calls or None}
    return {k: v for k, v in {**turn, "reasoning_content": thought}.items() if v is not None}


def history(count: int, content: str = "") -> list[Json]:
    turn = said(content, *({KEYS[0]: word} for word in WORDS[:count]))
    ids = (call["id"] for call in turn["tool_calls"])
    return [ASK, turn, *({"role": "tool", "tool_call_id": i, "content": RESULT} for i in ids)]
