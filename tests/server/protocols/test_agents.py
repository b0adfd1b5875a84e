"""Unmodified agent frameworks call tools through the server, on a model trained to call them."""

import json
import os

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.live import serving

pytestmark = pytest.mark.slow

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the temperature in Paris?"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
cities_asked = []


class Weather(BaseModel):
    city: str
    celsius: int


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    cities_asked.append(city)
    return "17 degrees Celsius"


@pytest.fixture(scope="module")
def granite():
    with serving(MODEL, dtype="int8", max_model_len=2048) as live:

        def greedily(chunk, logits):  # The clients set no seed.
            logits[logits.argmax()] += 1000

        live.tap.after = greedily
        yield live


@pytest.fixture(autouse=True)
def base_url(granite, monkeypatch):
    for prefix, path in (("OPENAI", "/v1"), ("ANTHROPIC", "")):
        monkeypatch.setenv(f"{prefix}_BASE_URL", granite.url + path)
        monkeypatch.setenv(f"{prefix}_API_KEY", "unused")
    cities_asked.clear()
    yield
    assert cities_asked == ["Paris"]


def test_the_openai_agents_sdk():
    tools = [agents.function_tool(get_temperature)]
    agent = agents.Agent("Forecaster", model="granite", tools=tools, output_type=Weather)
    result = agents.Runner.run_sync(agent, QUESTION)
    assert result.final_output == Weather(city="Paris", celsius=17)
    first, second = (response.usage for response in result.raw_responses)
    assert second.input_tokens_details.cached_tokens >= first.input_tokens


def test_pydantic_ai():
    agent = pydantic_ai.Agent("openai:granite", tools=[get_temperature], output_type=Weather)
    assert agent.run_sync(QUESTION).output == Weather(city="Paris", celsius=17)


def test_a_tool_loop_with_responses_stream():
    definition = {"description": get_temperature.__doc__, "parameters": CITY}
    tools = [{"type": "function", "name": "get_temperature", **definition}]
    items = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        with openai.OpenAI().responses.stream(model="granite", input=items, tools=tools) as stream:
            response = stream.get_final_response()
        items += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            result = get_temperature(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    assert "17" in response.output_text


def test_a_tool_loop_with_messages_stream():
    definition = {"description": get_temperature.__doc__, "input_schema": CITY}
    options = {
        "model": "granite",
        "max_tokens": 99,
        "tools": [{"name": "get_temperature", **definition}],
    }
    turns = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        with anthropic.Anthropic().messages.stream(messages=turns, **options) as stream:
            message = stream.get_final_message()
        results = [
            {
                "type": "tool_result",
                "tool_use_id": block.id,
                "content": get_temperature(**block.input),
            }
            for block in message.content
            if block.type == "tool_use"
        ]
        turns += [message.to_param(), {"role": "user", "content": results}]
    assert "17" in message.content[0].text


def test_anthropics_tool_runner_which_first_asks_the_server_to_keep_the_history():
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="granite",
        max_tokens=99,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(get_temperature)],
    )
    message = runner.until_done()
    assert "17" in message.content[0].text
    assert message.usage.cache_read_input_tokens > 100


def test_langchain():
    thermometer = tool(get_temperature)
    turns = [HumanMessage(QUESTION)]
    model = ChatOpenAI(model="granite").bind_tools([thermometer])
    turns.append(model.invoke(turns))
    turns += [thermometer.invoke(call) for call in turns[-1].tool_calls]
    assert "17" in model.invoke(turns).content
