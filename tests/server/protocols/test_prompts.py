"""Every chat route shows the model the right prompt, and ends its reply at the right token."""

import json
import shutil

import pytest

from tests.live import serving
from tests.server.clients import record_prompts
from tests.support import input_processor_of
from tests.templates import CALL_TEMPLATES
from worker.request_types.messages import Conversation

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
ROUTES = [CHAT, RESPONSES, MESSAGES, "/generate"]
QUESTION = [{"role": "user", "content": "Prices?"}]
THREE_ROLE_TEMPLATE = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}"
)
THINKING_TEMPLATE = "{{ messages[0].content }} {{ enable_thinking }} {{ thinking }}"


def post(server, route, turns, **fields):
    key = "input" if route == RESPONSES else "messages"
    return server.post(route, **{key: turns, "max_tokens": 1, **fields})


def prompt_of(server, route, turns, **fields):
    seen = record_prompts(server)
    response = post(server, route, turns, **fields)
    assert response.status_code == 200, response.text
    return seen[0]


def with_results(route, results):
    """Return a history that calls price for tea and for jam. `results` has contents by id."""
    items = ("tea", "jam")
    if route == RESPONSES:
        calls = [
            {"type": "function_call", "call_id": call_id, "name": f"price_{call_id}"}
            for call_id in items
        ]
        outputs = [
            {"type": "function_call_output", "call_id": call_id, "output": content}
            for call_id, content in results.items()
        ]
        return [*QUESTION, *calls, *outputs]
    if route == MESSAGES:
        calls = [
            {"type": "tool_use", "id": call_id, "name": f"price_{call_id}", "input": {}}
            for call_id in items
        ]
        outputs = [
            {"type": "tool_result", "tool_use_id": call_id, "content": content}
            for call_id, content in results.items()
        ]
        return [
            *QUESTION,
            {"role": "assistant", "content": calls},
            {"role": "user", "content": outputs},
        ]
    calls = [{"id": call_id, "function": {"name": f"price_{call_id}"}} for call_id in items]
    outputs = [
        {"role": "tool", "tool_call_id": call_id, "content": content}
        for call_id, content in results.items()
    ]
    return [*QUESTION, {"role": "assistant", "tool_calls": calls}, *outputs]


@pytest.mark.parametrize("route", ROUTES)
def test_results_are_shown_in_the_order_of_their_calls(server, route):
    prompt = prompt_of(server, route, with_results(route, {"jam": "Five", "tea": "Three"}))
    positions = [prompt.index(text) for text in ("price_tea", "price_jam", "Three", "Five")]
    assert positions == sorted(positions)


def test_results_are_ordered_in_a_format_without_a_template(old_checkpoint, load):
    input_processor = input_processor_of(load(old_checkpoint("internlm")))

    def ids(**results):
        return input_processor.encode(Conversation.parse({"messages": with_results(CHAT, results)}))

    assert ids(jam="the", tea="a") == ids(tea="a", jam="the") != ids(tea="the", jam="a")


@pytest.mark.parametrize(
    ("route", "part", "note"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}, "An image"),
        (RESPONSES, {"type": "input_image", "image_url": "data:image/png;base64,AA"}, "An image"),
        (RESPONSES, {"type": "input_file", "file_data": "AA"}, "A file"),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "AA"}}, "An image"),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "AA"}}, "A file"),
    ],
)
def test_a_line_of_text_takes_the_place_of_media_in_a_tool_result(server, route, part, note):
    results = {"tea": [{"type": "text", "text": "The label:"}, part], "jam": "Five"}
    prompt = prompt_of(server, route, with_results(route, results))
    assert f"The label:\n[{note} was left out here, because you can read only text.]" in prompt
    assert post(server, route, [{"role": "user", "content": [part]}]).status_code == 400


def test_a_tool_result_keeps_the_text_of_documents_and_search_results(server):
    document = {"type": "document", "source": {"type": "text", "data": "Three"}}
    found = {"type": "search_result", "title": "Jam", "source": "shop"}
    results = {"tea": [document], "jam": [{**found, "content": [{"type": "text", "text": "Five"}]}]}
    plain = {"tea": "Three", "jam": "Jam (shop)\nFive"}
    assert prompt_of(server, MESSAGES, with_results(MESSAGES, results)) == prompt_of(
        server, MESSAGES, with_results(MESSAGES, plain)
    )


@pytest.mark.parametrize("route", ROUTES)
def test_the_case_of_a_role_is_folded(server, use_template, route):
    use_template(THREE_ROLE_TEMPLATE)
    roles = ["SYSTEM", "User", "Assistant", "USER"]
    turns = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    assert prompt_of(server, route, turns) == "<system>0<user>1<assistant>2<user>3"


@pytest.mark.parametrize("route", [CHAT, "/generate", "/tokenize"])
def test_a_turn_that_the_template_leaves_out_is_refused(server, use_template, route):
    turns = [*QUESTION, {"role": "narrator", "content": "It rains."}, *QUESTION]
    assert post(server, route, turns).status_code == 200  # ChatML writes any role
    use_template(THREE_ROLE_TEMPLATE)
    response = post(server, route, turns)
    assert response.status_code == 400
    assert "messages: the chat template leaves out a turn with the role 'narrator'" in response.text


def test_a_rewritten_turn_is_not_taken_for_a_missing_one_and_hides_none(server, use_template):
    use_template(THREE_ROLE_TEMPLATE.replace("m.content", "m.content | replace('e', '3')"))
    assert prompt_of(server, CHAT, QUESTION) == "<user>Pric3s?"
    response = post(server, CHAT, [*QUESTION, {"role": "narrator", "content": "It rains."}])
    assert "'narrator'" in response.text


def test_a_template_that_writes_only_the_last_turn_refuses_a_history(server, use_template):
    use_template("{{ messages[-1].content }}")
    response = post(
        server, RESPONSES, [*QUESTION, {"role": "assistant", "content": "Low."}, *QUESTION]
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, "input")


@pytest.mark.parametrize("thinks", [False, True])
def test_each_clients_switch_for_thinking_reaches_the_template(server, use_template, thinks):
    use_template(THINKING_TEMPLATE)
    kind = {"type": "enabled" if thinks else "disabled"}
    requests = [
        *((route, {"enable_thinking": thinks}) for route in ROUTES),
        (CHAT, {"think": thinks}),
        (CHAT, {"thinking": kind}),
        (CHAT, {"reasoning": {"enabled": thinks}}),
        (MESSAGES, {"thinking": kind}),
    ]
    for route, fields in requests:
        assert prompt_of(server, route, QUESTION, **fields) == f"Prices? {thinks} {thinks}"
    for route in (CHAT, MESSAGES):
        response = post(server, route, QUESTION, thinking=kind, enable_thinking=not thinks)
        assert "conflicts with its alias" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_budget": 3},
        {"thinking_token_budget": 3},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
        {"reasoning": {"max_tokens": 3}},
    ],
    ids=json.dumps,
)
def test_each_clients_thinking_budget_ends_the_reasoning(server, use_template, fields):
    use_template(CALL_TEMPLATES["tags"])
    server.tap.say(" on" * 9)
    [choice] = post(server, CHAT, QUESTION, max_tokens=12, **fields).json()["choices"]
    assert choice["message"]["reasoning_content"] == "on on on"


@pytest.mark.parametrize("join", ["\n", ""])
@pytest.mark.parametrize("values", ["cc_version=2.1.7.a1; cc_entrypoint=cli; cch=0f3e2;", "cch=9;"])
def test_claude_codes_billing_line_is_dropped(server, values, join):
    line = f"x-anthropic-billing-header: {values}"
    wanted = prompt_of(server, MESSAGES, QUESTION, system="Be brief.")
    blocks = [{"type": "text", "text": text} for text in (line, "Be brief.")]
    assert prompt_of(server, MESSAGES, QUESTION, system=blocks) == wanted
    proxied = {"role": "system", "content": f"{line}{join}Be brief."}
    assert prompt_of(server, CHAT, [proxied, *QUESTION]) == wanted
    assert prompt_of(server, MESSAGES, QUESTION, system=line) == prompt_of(
        server, MESSAGES, QUESTION
    )
    assert line in prompt_of(server, MESSAGES, [{"role": "user", "content": line}])


def test_a_system_message_is_cleared_by_the_next_user_message(server):
    note = {"role": "system", "content": "Be kind.", "clear_at": "next_user_message"}
    later = [{"role": "assistant", "content": "Low."}, *QUESTION]
    assert "Be kind." in prompt_of(server, MESSAGES, [*QUESTION, note])
    assert "Be kind." not in prompt_of(server, MESSAGES, [*QUESTION, note, *later])
    assert "Be kind." in prompt_of(
        server, MESSAGES, [*QUESTION, {**note, "clear_at": "never"}, *later]
    )
    assert "clear_at" in post(server, MESSAGES, [{**note, "role": "user"}]).text


@pytest.fixture(scope="module")
def fine_tune(tiny_llama, tmp_path_factory):
    """Serve a ChatML model whose files all name its base model's EOS token."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("tuned"), dirs_exist_ok=True)
    changes = {
        "config.json": {"eos_token_id": 0},
        "generation_config.json": {"eos_token_id": 0},
        "tokenizer_config.json": {"eos_token": "<|endoftext|>"},
    }
    for name, values in changes.items():
        path = folder / name
        path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | values))
    with serving(folder) as live:
        yield live


@pytest.mark.slow
def test_a_chat_stops_at_the_templates_end_of_turn(fine_tune):
    fine_tune.tap.say("Low.<|im_end|>\n<|im_start|>user\nInvented")
    for route in ROUTES:
        reply = post(fine_tune, route, QUESTION, max_tokens=20).text
        assert '"Low."' in reply
        assert "Invented" not in reply
    assert "Invented" in post(fine_tune, CHAT, QUESTION, max_tokens=20, ignore_eos=True).text
    assert "Invented" in fine_tune.text(prompt="Prices?")


@pytest.mark.slow
def test_a_constrained_reply_may_end_at_the_templates_end_of_turn(fine_tune):
    fine_tune.tap.say("12<|im_end|>34")
    reply = post(fine_tune, "/generate", QUESTION, max_tokens=9, regex=r"\d+").json()
    assert (reply["text"], reply["finish_reason"]) == ("12", "stop")


def test_a_chat_stops_at_an_end_of_turn_that_the_tokenizer_lacks(server, use_template):
    use_template(CALL_TEMPLATES["markers"].replace("<|im_end|>", "<|over|>"))
    server.tap.say("Low.<|over|>Invented")
    [choice] = post(server, CHAT, QUESTION, max_tokens=20).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Low.", "stop")
