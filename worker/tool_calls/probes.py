"""Probes are chat messages made of unique words, which can be found in a template's output."""

from worker.request_types.json_values import Json

QUESTION = "probequestion"
ANSWER = "probeanswer"
REASONING = "probethought"
RESULT = "proberesult"
FUNCTION = "probefunction"
CALL_ID = "probecallidentifier"
KEYS = ("probekeya", "probekeyb")
VALUES = ("probewordx", "probewordy")

USER_TURN: Json = {"role": "user", "content": QUESTION}
_PROPERTIES = {key: {"type": "string", "description": "Any."} for key in KEYS}
TOOL: Json = {
    "type": "function",
    "function": {
        "name": FUNCTION,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
    },
}


def assistant_turn(content: str = "", *call_arguments: Json, reasoning: str | None = None) -> Json:
    """Return an assistant message, with one call of FUNCTION for each set of arguments."""
    tool_calls = []
    for index, arguments in enumerate(call_arguments):
        function = {"name": FUNCTION, "arguments": arguments}
        tool_calls.append({"id": f"{CALL_ID}{index}", "type": "function", "function": function})
    turn: Json = {"role": "assistant", "content": content}
    if tool_calls:
        turn["tool_calls"] = tool_calls
    if reasoning is not None:
        turn["reasoning_content"] = reasoning
    return turn


def tool_call_history(call_count: int, content: str = "") -> list[Json]:
    """Return a question, a reply that makes one or two calls, and the result of each call."""
    call_arguments = [{KEYS[0]: value} for value in VALUES[:call_count]]
    reply = assistant_turn(content, *call_arguments)
    turns = [USER_TURN, reply]
    for call in reply["tool_calls"]:
        turns.append({"role": "tool", "tool_call_id": call["id"], "content": RESULT})
    return turns
