"""The playground and /docs work in a real browser."""

import json
import os
import shutil
import subprocess

import httpx
import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import save_file

from tests.live import command, process, serving
from tests.server.playground.browsing import (
    PHONE,
    PLAIN_HTTP_HOST,
    buttons,
    center,
    exchange,
    message_box,
    press,
    press_and_read_clipboard,
    radio,
    send,
    turn_texts,
    wait_for_drawing,
)
from tests.support import wait_for

pytestmark = pytest.mark.slow


def test_markdown_is_rendered_and_html_stays_text(page, server):
    markup = "<script>document.title='x'</script><img src=x onerror=\"document.title='x'\">"
    links = "[a](javascript:alert(1)) ![b](http://example.org/b.png) [c](/generate)"
    reply = f"<think>Hm.</think>{markup} {links}\n\n- one\n- **two**\n\n```py\nx = '<b>'\n```"
    exchange(page, server, "It's <b>me</b>", reply)
    expect(page.locator("pre code")).to_have_text("x = '<b>'")
    expect(page.locator(".markdown li strong")).to_have_text("two")
    expect(page.locator(".markdown")).to_contain_text(markup)
    assert (page.title(), page.locator("#log :is(script, img, b)").count()) == ("Tokenwell", 0)
    assert page.locator("#log [href]").evaluate_all("all => all.map(a => a.href)") == [
        "http://example.org/b.png"
    ]
    expect(page.locator(".reasoning .plain")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning .plain")).to_have_text("Hm.")
    page.locator("#log a[href]").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("pre button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "x = '<b>'"


def test_no_typed_text_is_lost(page, server):
    server.tap.hold()
    send(page, "First")
    expect(buttons(page, "Stop")).to_be_enabled()
    page.keyboard.type("Second")
    page.keyboard.press("Escape")
    expect(message_box(page)).to_have_value("First\nSecond")
    page.reload()
    expect(message_box(page)).to_have_value("First\nSecond")
    send(page, "Third")
    page.reload()  # the request's failure may come before the page goes, or not
    expect(page.locator("#details")).to_contain_text("fused")
    wait_for_drawing(page)
    assert [*page.locator(".user").all_inner_texts(), message_box(page).input_value()][0] == "Third"


def test_chats_survive_a_switch_a_reload_and_clear(page, server):
    exchange(page, server, "Hi", "Hello")
    message_box(page).fill("Unsent")
    page.get_by_label("Raw prompt").check()
    exchange(page, server, "Count:", " one")
    page.get_by_label("Seed").fill("7")
    page.reload()
    expect(turn_texts(page)).to_have_text(["Count: one"])
    expect(page.get_by_label("Seed")).to_have_value("7")
    radio(page, "Chat").check()
    expect(message_box(page)).to_have_value("Unsent")
    press(page, "Clear")
    expect(turn_texts(page)).to_have_count(0)
    press(page, "Undo")
    expect(turn_texts(page)).to_have_text(["Hi", "Hello"])


def test_edit_and_regenerate(page, server):
    exchange(page, server, "One", "a")
    exchange(page, server, "Two", "b")
    server.tap.say("c")
    press(page, "Regenerate")
    expect(turn_texts(page)).to_have_text(["One", "a", "Two", "c"])
    page.get_by_role("button", name="Edit").first.click()
    page.keyboard.press("Control+A")
    page.keyboard.type("Uno")
    page.reload()
    press(page, "Save and resend")
    expect(turn_texts(page)).to_have_text(["Uno", "c"])
    press(page, "Undo")
    expect(turn_texts(page)).to_have_text(["One", "a", "Two", "c"])


def test_escape_closes_the_editor_and_white_space_is_not_sent(page, server, request):
    exchange(page, server, "One", "a")
    sent = []

    def record(sent_request):
        sent.append(sent_request.url)

    page.on("request", record)
    request.addfinalizer(lambda: page.remove_listener("request", record))
    send(page, "  \n ")
    press(page, "Edit")
    page.get_by_label("Edited message").fill("   ")
    expect(buttons(page, "Save and resend")).to_be_disabled()
    page.keyboard.press("Control+Enter")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Edited message")).to_be_hidden()
    expect(buttons(page, "Edit")).to_be_focused()
    expect(turn_texts(page)).to_have_text(["One", "a"])
    assert [url for url in sent if "completions" in url] == []


def test_on_a_phone_code_is_uncovered_and_no_button_takes_anothers_place(page, server):
    page.set_viewport_size(PHONE)
    line = "pip install --upgrade --no-cache-dir tokenwell transformers safetensors"
    exchange(page, server, "How?", f"```sh\n{line}\n```")
    code = page.locator("pre code")
    expect(code).to_have_text(line)
    button = buttons(page, "Copy code").bounding_box()
    assert button["y"] + button["height"] <= code.bounding_box()["y"]
    assert code.evaluate("code => code.scrollWidth - code.clientWidth") == 0
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    def places():
        return [buttons(page, name).bounding_box() for name in ("Undo", "Redo", "Clear")]

    clear = center(buttons(page, "Clear"))
    press(page, "Chats")
    page.touchscreen.tap(*clear)  # on the dimmed page, to close the list
    expect(buttons(page, "New chat")).to_be_hidden()
    wait_for_drawing(page)
    expect(turn_texts(page)).to_have_count(2)

    before = places()
    buttons(page, "Clear").dblclick(delay=40)
    expect(buttons(page, "Undo")).to_be_enabled()
    expect(turn_texts(page)).to_have_count(0)
    assert places() == before


def test_streams_and_stops_but_not_by_a_double_click(page, server):
    server.tap.say("one two three four")
    server.tap.hold()
    message_box(page).fill("Count")
    page.locator("#send").dblclick()
    wait_for(lambda: server.load().running or server.load().waiting)
    server.tap.allow(2)
    expect(turn_texts(page)).to_have_text(["Count", "one two"])
    press(page, "Stop")
    expect(page.locator(".note")).to_have_text("Stopped.")
    wait_for(lambda: server.server.state.open_requests == 0)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_curl_is_what_the_page_shows(page, server):
    exchange(page, server, "It's me", "Hello")
    page.get_by_label("Seed").fill("12345678901234567891")
    command = press_and_read_clipboard(page, "Copy as curl")
    body = json.loads(command.partition("-d '")[2][:-1].replace("'\\''", "'"))
    assert body["seed"] == 12345678901234567891
    assert body["messages"] == [{"role": "user", "content": "It's me"}]
    assert b'"finish_reason":"stop"' in subprocess.check_output(["sh", "-c", command])


def test_tokens_show_spaces_and_small_probabilities(page, server):
    server.tap.say(" a\n")
    dictate = server.tap.after
    expect(page.locator("#legend")).to_be_hidden()
    radio(page, "Tokens").check()
    expect(page.get_by_text("Under each token: its id and probability")).to_be_visible()
    page.get_by_label("Temperature").fill("0")

    def dictate_with_low_probability(chunk, logits):
        logits[:] = 0
        dictate(chunk, logits)
        logits[logits > 0] = 4.6

    server.tap.after = dictate_with_low_probability
    send(page, "Hi")
    expect(page.locator(".token")).to_have_text(["·a", "↵", "<|im_end|>"])
    expect(page.locator(".token").first).to_have_attribute("data-note", "253 · 0.2%")
    expect(page.locator(".token").first).to_be_visible()


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("width", "height"), [(360, 700), (720, 340), (1000, 300)])
def test_limits_are_explained_in_any_window(page, server, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.get_by_label("New tokens").fill("2")
    exchange(page, server, "Count", "one two three")
    expect(page.locator(".note")).to_contain_text("Raise New tokens")
    send(page, "a " * 3000)
    expect(page.get_by_role("alert")).to_contain_text("holds 2048. Delete earlier messages")
    expect(message_box(page)).to_have_value("a " * 3000)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("#log").bounding_box()["height"] >= 150
    press(page, "Delete")
    expect(turn_texts(page)).to_have_count(0)


@pytest.fixture(scope="module")
def keyed_server(tiny_llama, tmp_path_factory):
    """Yield a server that has an API key and a LoRA adapter."""
    adapter = tmp_path_factory.mktemp("adapter")
    pair = {
        "lm_head.lora_A.weight": torch.ones(1, 64),
        "lm_head.lora_B.weight": torch.ones(49216, 1),
    }
    save_file(pair, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"r": 1}')
    with serving(tiny_llama, api_key="secret", lora={"tuned": adapter}) as live:
        yield live


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_a_key_and_an_adapter(blank_page, keyed_server):
    page = blank_page
    page.set_viewport_size(PHONE)
    page.goto(keyed_server.url)
    error = page.get_by_role("alert")
    expect(error).to_contain_text("needs a key")
    expect(error).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("API key")).to_be_in_viewport(ratio=1)
    for key, message in (("wrong", "key is wrong"), ("clé", "ASCII")):
        enter_key(page, key)
        expect(error).to_contain_text(message)
        expect(page.get_by_label("API key")).to_be_focused()
    enter_key(page, "secret")
    expect(error).to_be_hidden()
    expect(message_box(page)).to_be_focused()

    page.get_by_label("Adapter").select_option("tuned")
    page.reload()
    expect(page.get_by_label("Adapter")).to_have_value("tuned")
    seen = set()
    keyed_server.tap.before = lambda chunks: seen.add(chunks[0].sequence.adapter)
    exchange(page, keyed_server, "Hi", "Hello")
    assert seen == {1}
    assert "secret" not in page.evaluate("JSON.stringify(localStorage)")


def test_copying_over_plain_http_and_curl_with_a_key(blank_page, keyed_server):
    page = blank_page
    page.goto(f"http://{PLAIN_HTTP_HOST}:{keyed_server.port}")
    assert page.evaluate("typeof navigator.clipboard") == "undefined"
    expect(page.get_by_role("alert")).to_contain_text("needs a key")
    enter_key(page, "secret")
    exchange(page, keyed_server, "Hi", "```\none\n  two\n```")
    expect(page.locator("pre code")).to_contain_text("two")

    def copy_and_paste(name):
        press(page, name)
        expect(page.locator(":focus")).to_have_text("Copied")
        message_box(page).press("Control+V")
        pasted = message_box(page).input_value()
        message_box(page).clear()
        return pasted

    assert copy_and_paste("Copy code") == "one\n  two"

    curl = copy_and_paste("Copy as curl").replace(PLAIN_HTTP_HOST, "127.0.0.1")
    expect(page.get_by_text("export TOKENWELL_API_KEY=")).to_be_visible()
    assert "secret" not in curl
    environment = {"PATH": os.environ["PATH"]}
    unset = subprocess.run(["sh", "-c", curl], env=environment, capture_output=True, text=True)
    assert "TOKENWELL_API_KEY: set it to your API key" in unset.stderr
    environment["TOKENWELL_API_KEY"] = "secret"
    assert b'"finish_reason":"stop"' in subprocess.check_output(["sh", "-c", curl], env=environment)


def test_the_api_page_takes_a_key_and_shows_ndjson(blank_page, keyed_server):
    page = blank_page
    keyed_server.tap.say("one two")
    page.goto(f"{keyed_server.url}/docs/")
    expect(page).to_have_url(f"{keyed_server.url}/docs")
    expect(page.get_by_text("/v1/messages/count_tokens")).to_be_visible()
    press(page, "Authorize")
    page.locator(".auth-container input").fill("secret")
    page.locator(".auth-container .authorize").click()
    page.locator(".auth-container .btn-done").click()
    page.get_by_text("/generate_stream", exact=True).click()
    press(page, "Try it out")
    press(page, "Execute")
    answer = page.locator(".live-responses-table")
    expect(answer).to_contain_text('"text": " two"')
    expect(answer).not_to_contain_text("can't parse JSON")


def test_a_broken_stream_and_an_unreachable_server_are_reported(page):
    score = {"id": 1, "token": "a", "logprob": 0}
    choice_without_ending = {"delta": {"content": "a"}, "logprobs": {"content": [score]}}
    stream = f"data: {json.dumps({'choices': [choice_without_ending]})}\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))
    send(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
    expect(page.locator(".note")).to_contain_text("interrupted")
    expect(turn_texts(page)).to_have_text(["Hi", "a"])

    page.route("**/v1/chat/completions", lambda route: route.abort())
    send(page, "Again")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(message_box(page)).to_have_value("Again")


@pytest.mark.extended
def test_a_killed_server_and_its_successor_with_no_chat_template(blank_page, tiny_llama, tmp_path):
    page = blank_page
    arguments = command("serve", tiny_llama, "--port", 0, "--max-model-len", "60k")
    with process(arguments) as (child, url):
        page.goto(url)
        expect(page.locator("#model")).to_have_text(str(tiny_llama))
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("New tokens").fill("60000")
        send(page, "Hi")
        expect(page.locator("#speed")).to_contain_text("tokens/s")
        child.kill()
        expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
        expect(page.locator(".note")).to_contain_text("interrupted")
        expect(page.locator(".assistant .text")).not_to_be_empty()
        send(page, "Again")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        expect(message_box(page)).to_have_value("Again")

    base_model = tmp_path / "base-model"
    shutil.copytree(tiny_llama, base_model, ignore=shutil.ignore_patterns("chat_template.jinja"))
    notice = page.get_by_text("This model has no chat template")
    expect(notice).to_be_hidden()
    with serving(base_model, port=httpx.URL(url).port, max_model_len=777):
        # Nothing is pressed, and the page is not reloaded.
        expect(page.locator("#model")).to_have_text(str(base_model))
        expect(page.locator("#details")).to_contain_text("777")
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(notice).to_be_visible()
        expect(turn_texts(page).first).to_have_text("Hi")

        page.evaluate("localStorage.clear(); sessionStorage.clear()")
        page.reload()
        expect(notice).to_be_visible()
        expect(radio(page, "Raw prompt")).to_be_checked()


def test_a_tab_that_was_hidden_during_a_restart_asks_again(page, server):
    info = {**server.client.get("/info").json(), "model": "successor", "chat_template": "none"}
    page.route("**/info", lambda route: route.fulfill(json=info))
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator("#model")).to_have_text("successor")
    expect(page.get_by_text("This model has no chat template")).to_be_visible()
    expect(radio(page, "Raw prompt")).to_be_checked()
