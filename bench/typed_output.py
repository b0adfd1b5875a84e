"""Check that structured output does not make a model call tools that it otherwise would not.

Each conversation is sent twice, with the same tools: without `response_format`, and with it.
The run fails if the second request calls a tool that the first did not.
"""

import argparse
import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx
import jsonschema

from bench.local import local_server

Json = dict[str, Any]


def object_schema(**types: str) -> Json:
    """Return the schema of an object that has exactly these properties."""
    properties = {name: {"type": json_type} for name, json_type in types.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": list(types),
        "additionalProperties": False,
    }


def tool(name: str, description: str, **types: str) -> Json:
    function = {"name": name, "description": description, "parameters": object_schema(**types)}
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
WEATHER = object_schema(city="string", celsius="number")
PRICE = object_schema(product="string", euros="number")
ANSWER = object_schema(answer="string")

# Each row has the tools, the answer's schema, a question, and the first tool's argument and result.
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
    (OFFICE, object_schema(room="string"), "Which room has the sales team?", "sales", "Room B4"),
    (OFFICE, ANSWER, "I am looking for the legal team.", "legal", "No such team was found."),
    (
        OFFICE,
        object_schema(floor="integer"),
        "What floor is support on?",
        "support",
        "Room 5, floor 3",
    ),
]
# No tool can help with these messages.
SMALL_TALK = [
    (TRAVEL, "What is the capital of Spain?"),
    (TRAVEL, "Thank you, that is all."),
    (SHOP, "What is 12 plus 30?"),
    (SHOP, "Hello! Who are you?"),
    (OFFICE, "Give me a synonym of quick."),
    (OFFICE, "Translate 'good morning' into French."),
]


@dataclass(frozen=True)
class Conversation:
    """A conversation has the tools on offer, and the schema that an answer must match."""

    label: str
    messages: list[Json]
    tools: list[Json]
    schema: Json


@dataclass(frozen=True)
class Reply:
    """A reply counts the calls to each tool. It has content only if it ended normally."""

    calls: Counter[str]
    content: str | None


def conversations() -> Iterator[Conversation]:
    """Yield each lookup before and after its tool has answered, and then the small talk."""
    for tools, schema, question, argument, result in LOOKUPS:
        user_message = {"role": "user", "content": question}
        yield Conversation("needs a tool", [user_message], tools, schema)

        function = tools[0]["function"]
        [parameter] = function["parameters"]["properties"]
        call = {"name": function["name"], "arguments": json.dumps({parameter: argument})}
        tool_calls = [{"id": "call_1", "type": "function", "function": call}]
        messages: list[Json] = [
            user_message,
            {"role": "assistant", "tool_calls": tool_calls},
            {"role": "tool", "tool_call_id": "call_1", "content": result},
        ]
        yield Conversation("has its result", messages, tools, schema)
    for tools, question in SMALL_TALK:
        yield Conversation("needs no tool", [{"role": "user", "content": question}], tools, ANSWER)


def greedy_reply(client: httpx.Client, conversation: Conversation, **fields: object) -> Reply:
    body = {
        "temperature": 0,
        "max_tokens": 80,
        "messages": conversation.messages,
        "tools": conversation.tools,
        **fields,
    }
    response = client.post("/v1/chat/completions", json=body).raise_for_status()
    [choice] = response.json()["choices"]
    message = choice["message"]
    calls = Counter(call["function"]["name"] for call in message.get("tool_calls") or ())
    if choice["finish_reason"] != "stop":
        return Reply(calls, content=None)
    return Reply(calls, message["content"])


def compare(client: httpx.Client) -> Counter[str]:
    """Send each conversation without and with a format, and count how the replies differ."""
    counts: Counter[str] = Counter()
    for conversation in conversations():
        json_schema = {"name": "answer", "schema": conversation.schema}
        response_format = {"type": "json_schema", "json_schema": json_schema}
        plain = greedy_reply(client, conversation)
        typed = greedy_reply(client, conversation, response_format=response_format)
        if typed.content is not None:
            jsonschema.validate(json.loads(typed.content), conversation.schema)
        findings = {
            "conversations": True,
            "with an added call": bool(typed.calls - plain.calls),
            "with a lost call": bool(plain.calls - typed.calls),
            "with a valid typed answer": typed.content is not None,
        }
        for finding, applies in findings.items():
            counts[finding] += 1 if applies else 0
        plain_summary = dict(plain.calls) or "prose"
        typed_summary = dict(typed.calls) or typed.content
        print(f"{conversation.label}: {conversation.messages[0]['content']}", flush=True)
        print(f"    plain: {plain_summary}; typed: {typed_summary}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--url", help="a running server to ask, instead of starting one")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        url = arguments.url
        if not url:
            _, _, url = stack.enter_context(local_server(arguments.model))
        client = stack.enter_context(httpx.Client(base_url=url, timeout=600))
        counts = compare(client)
    print(", ".join(f"{count} {finding}" for finding, count in counts.items()))
    if counts["with an added call"]:
        raise SystemExit("Typed output caused a call.")


if __name__ == "__main__":
    main()
