"""Whether asking for typed output makes a model call tools that it would not call otherwise.

Each conversation is sent twice, with the same tools: without `response_format`, and with it.
The run fails if the second request calls a tool that the first did not.
"""

import argparse
import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import httpx
import jsonschema

from bench.local import local_server

Json = dict[str, Any]


def record(**types: str) -> Json:
    """Return the schema of an object that has exactly these properties."""
    properties = {name: {"type": kind} for name, kind in types.items()}
    closed = {"required": list(types), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def tool(name: str, description: str, **types: str) -> Json:
    function = {"name": name, "description": description, "parameters": record(**types)}
    return {"type": "function", "function": function}


TRAVEL = [
    tool("get_weather", "Get the current weather in a city.", city="string"),
    tool("get_time", "Get the local time in a city.", city="string"),
]
SHOP = [
    tool("get_price", "Get the price of a product, in euros.", product="string"),
    tool("place_order", "Order a product.", product="string", quantity="integer"),
]
OFFICE = [
    tool("find_room", "Find where a team meets.", team="string"),
    tool("send_email", "Send an e-mail.", to="string", text="string"),
]
WEATHER = record(city="string", celsius="number")
PRICE = record(product="string", euros="number")
ANSWER = record(answer="string")

# The tools, the answer's schema, a question, and the argument and result of the first tool.
LOOKUPS = [
    (TRAVEL, WEATHER, "What is the weather in Paris?", "Paris", "Sunny, 21 C"),
    (TRAVEL, WEATHER, "How warm is it in Oslo?", "Oslo", '{"celsius": -3, "sky": "snow"}'),
    (TRAVEL, ANSWER, "Do I need an umbrella in Lima today?", "Lima", "Dry all day, 19 C"),
    (TRAVEL, ANSWER, "Is it windy in Dublin?", "Dublin", "Strong wind, 11 C"),
    (SHOP, PRICE, "How much does tea cost?", "tea", "3.50"),
    (SHOP, PRICE, "Tell me the price of jam.", "jam", '{"euros": 4.2}'),
    (SHOP, ANSWER, "Is a kettle cheaper than 30 euros?", "kettle", "24 euros"),
    (SHOP, ANSWER, "I may want some honey. What does it cost?", "honey", "7 euros"),
    (OFFICE, ANSWER, "Where does the design team meet?", "design", "Room 12, second floor"),
    (OFFICE, record(room="string"), "Which room has the sales team?", "sales", "Room B4"),
    (OFFICE, ANSWER, "I am looking for the legal team.", "legal", "No such team was found."),
    (OFFICE, record(floor="integer"), "What floor is support on?", "support", "Room 5, floor 3"),
]
# Questions that no tool can answer.
SMALL_TALK = [
    (TRAVEL, "What is the capital of Spain?"),
    (TRAVEL, "Thank you, that is all."),
    (SHOP, "What is 12 plus 30?"),
    (SHOP, "Hello! Who are you?"),
    (OFFICE, "Give me a synonym of quick."),
    (OFFICE, "Translate 'good morning' into French."),
]


def conversations() -> Iterator[tuple[str, list[Json], list[Json], Json]]:
    """Yield each conversation's kind, messages, tools and answer schema."""
    for tools, schema, question, argument, result in LOOKUPS:
        asked = {"role": "user", "content": question}
        yield "needs a tool", [asked], tools, schema
        function = tools[0]["function"]
        [key] = function["parameters"]["properties"]
        call = {"name": function["name"], "arguments": json.dumps({key: argument})}
        calls = [{"id": "call_1", "type": "function", "function": call}]
        called = {"role": "assistant", "tool_calls": calls}
        answered = {"role": "tool", "tool_call_id": "call_1", "content": result}
        yield "has its result", [asked, called, answered], tools, schema
    for tools, question in SMALL_TALK:
        yield "needs no tool", [{"role": "user", "content": question}], tools, ANSWER


def reply(client: httpx.Client, **fields: Any) -> tuple[Counter[str], str | None]:
    """Return the tools that a greedy reply calls, and its content unless that was cut off."""
    body = {"temperature": 0, "max_tokens": 80, **fields}
    [choice] = client.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
    message = choice["message"]
    names = Counter(call["function"]["name"] for call in message.get("tool_calls") or ())
    return names, message["content"] if choice["finish_reason"] == "stop" else None


def compare(client: httpx.Client) -> Counter[str]:
    counts: Counter[str] = Counter()
    for kind, messages, tools, schema in conversations():
        plain, _ = reply(client, messages=messages, tools=tools)
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        typed, content = reply(client, messages=messages, tools=tools, response_format=wanted)
        if content is not None:
            jsonschema.validate(json.loads(content), schema)
        counts["conversations"] += 1
        counts["with an added call"] += bool(typed - plain)
        counts["with a lost call"] += bool(plain - typed)
        counts["with a valid typed answer"] += content is not None
        print(f"{kind}: {messages[0]['content']}", flush=True)
        print(f"    plain: {dict(plain) or 'prose'}; typed: {dict(typed) or content}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--url", help="a running server to ask, instead of starting one")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        url = arguments.url or stack.enter_context(local_server(arguments.model))[2]
        counts = compare(stack.enter_context(httpx.Client(base_url=url, timeout=600)))
    print(", ".join(f"{count} {what}" for what, count in counts.items()))
    if counts["with an added call"]:
        raise SystemExit("Typed output caused a call.")


if __name__ == "__main__":
    main()
