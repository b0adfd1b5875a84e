"""The playground and /docs, in a real browser."""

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
    box,
    buttons,
    centre,
    choice,
    copied,
    exchange,
    press,
    send,
    texts,
    wait_for_drawing,
)
from tests.support import wait_for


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
    expect(page.locator(".thoughts .plain")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".thoughts .plain")).to_have_text("Hm.")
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
    expect(box(page)).to_have_value("First\nSecond")
    page.reload()
    expect(box(page)).to_have_value("First\nSecond")
    send(page, "Third")
    page.reload()  # the request's failure may come before the page goes, or not
    expect(page.locator("#details")).to_contain_text("fused")
    wait_for_drawing(page)
    assert [*page.locator(".user").all_inner_texts(), box(page).input_value()][0] == "Third"


def test_chats_survive_a_switch_a_reload_and_clear(page, server):
    exchange(page, server, "Hi", "Hello")
    box(page).fill("Unsent")
    page.get_by_label("Raw prompt").check()
    exchange(page, server, "Count:", " one")
    page.get_by_label("Seed").fill("7")
    page.reload()
    expect(texts(page)).to_have_text(["Count: one"])
    expect(page.get_by_label("Seed")).to_have_value("7")
    choice(page, "Chat").check()
    expect(box(page)).to_have_value("Unsent")
    press(page, "Clear")
    expect(texts(page)).to_have_count(0)
    press(page, "Undo")
    expect(texts(page)).to_have_text(["Hi", "Hello"])


def test_edit_and_regenerate(page, server):
    exchange(page, server, "One", "a")
    exchange(page, server, "Two", "b")
    server.tap.say("c")
    press(page, "Regenerate")
    expect(texts(page)).to_have_text(["One", "a", "Two", "c"])
    page.get_by_role("button", name="Edit").first.click()
    page.keyboard.press("Control+A")
    page.keyboard.type("Uno")
    page.reload()
    press(page, "Save and resend")
    expect(texts(page)).to_have_text(["Uno", "c"])
    press(page, "Undo")
    expect(texts(page)).to_have_text(["One", "a", "Two", "c"])


def test_escape_closes_the_editor_and_white_space_is_not_sent(page, server):
    exchange(page, server, "One", "a")
    sent = []
    page.on("request", lambda request: sent.append(request.url))
    send(page, "  \n ")
    press(page, "Edit")
    page.get_by_label("Edited message").fill("   ")
    expect(buttons(page, "Save and resend")).to_be_disabled()
    page.keyboard.press("Control+Enter")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Edited message")).to_be_hidden()
    expect(buttons(page, "Edit")).to_be_focused()
    expect(texts(page)).to_have_text(["One", "a"])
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

    clear = centre(buttons(page, "Clear"))
    press(page, "Chats")
    page.touchscreen.tap(*clear)  # on the dimmed page, to close the list
    expect(buttons(page, "New chat")).to_be_hidden()
    wait_for_drawing(page)
    expect(texts(page)).to_have_count(2)

    before = places()
    buttons(page, "Clear").dblclick(delay=40)
    expect(buttons(page, "Undo")).to_be_enabled()
    expect(texts(page)).to_have_count(0)
    assert places() == before


def test_streams_and_stops_but_not_by_a_double_click(page, server):
    server.tap.say("one two three four")
    server.tap.hold()
    box(page).fill("Count")
    page.locator("#send").dblclick()
    wait_for(lambda: server.load().running or server.load().waiting)
    server.tap.allow(2)
    expect(texts(page)).to_have_text(["Count", "one two"])
    press(page, "Stop")
    expect(page.locator(".note")).to_have_text("Stopped.")
    wait_for(lambda: server.server.state.open_requests == 0)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_curl_is_what_the_page_shows(page, server):
    exchange(page, server, "It's me", "Hello")
    page.get_by_label("Seed").fill("12345678901234567891")
    command = copied(page, "Copy as curl")
    body = json.loads(command.partition("-d '")[2][:-1].replace("'\\''", "'"))
    assert body["seed"] == 12345678901234567891
    assert body["messages"] == [{"role": "user", "content": "It's me"}]
    assert b'"finish_reason":"stop"' in subprocess.check_output(["sh", "-c", command])


def test_tokens_show_spaces_and_small_chances(page, server):
    server.tap.say(" a\n")
    dictate = server.tap.after
    expect(page.locator("#legend")).to_be_hidden()
    choice(page, "Tokens").check()
    expect(page.get_by_text("Under each token: its id and probability")).to_be_visible()
    page.get_by_label("Temperature").fill("0")

    def barely(chunk, logits):
        logits[:] = 0
        dictate(chunk, logits)
        logits[logits > 0] = 4.6

    server.tap.after = barely
    send(page, "Hi")
    expect(page.locator(".token")).to_have_text(["·a", "↵", "<|im_end|>"])
    expect(page.locator(".token").first).to_have_attribute("data-note", "253 · 0.2%")
    expect(page.locator(".token").first).to_be_visible()


@pytest.mark.parametrize(("width", "height"), [(360, 700), (720, 340), (1000, 300)])
def test_limits_are_explained_in_any_window(page, server, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.get_by_label("New tokens").fill("2")
    exchange(page, server, "Count", "one two three")
    expect(page.locator(".note")).to_contain_text("Raise New tokens")
    send(page, "a " * 3000)
    expect(page.get_by_role("alert")).to_contain_text("holds 2048. Delete earlier messages")
    expect(box(page)).to_have_value("a " * 3000)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("#log").bounding_box()["height"] >= 150
    press(page, "Delete")
    expect(texts(page)).to_have_count(0)


@pytest.fixture(scope="module")
def guarded(tiny_llama, tmp_path_factory):
    """A server with an API key and an adapter."""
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


def test_a_key_and_an_adapter(blank, guarded):
    page = blank
    page.set_viewport_size(PHONE)
    page.goto(guarded.url)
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
    expect(box(page)).to_be_focused()

    page.get_by_label("Adapter").select_option("tuned")
    page.reload()
    expect(page.get_by_label("Adapter")).to_have_value("tuned")
    seen = set()
    guarded.tap.before = lambda chunks: seen.add(chunks[0].sequence.adapter)
    exchange(page, guarded, "Hi", "Hello")
    assert seen == {1}
    assert "secret" not in page.evaluate("JSON.stringify(localStorage)")


def test_copying_over_plain_http_and_curl_with_a_key(blank, guarded):
    page = blank
    page.goto(f"http://{PLAIN_HTTP_HOST}:{guarded.port}")
    assert page.evaluate("typeof navigator.clipboard") == "undefined"
    expect(page.get_by_role("alert")).to_contain_text("needs a key")
    enter_key(page, "secret")
    exchange(page, guarded, "Hi", "```\none\n  two\n```")
    expect(page.locator("pre code")).to_contain_text("two")

    def copy_and_paste(name):
        press(page, name)
        expect(page.locator(":focus")).to_have_text("Copied")
        box(page).press("Control+V")
        pasted = box(page).input_value()
        box(page).clear()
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


def test_the_api_page_takes_a_key_and_shows_ndjson(blank, guarded):
    page = blank
    guarded.tap.say("one two")
    page.goto(f"{guarded.url}/docs/")
    expect(page).to_have_url(f"{guarded.url}/docs")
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


def test_a_killed_server_and_its_successor_with_no_chat_template(blank, tiny_llama, tmp_path):
    page = blank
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
        expect(box(page)).to_have_value("Again")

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
        expect(texts(page).first).to_have_text("Hi")

        page.evaluate("localStorage.clear(); sessionStorage.clear()")
        page.reload()
        expect(notice).to_be_visible()
        expect(choice(page, "Raw prompt")).to_be_checked()


def test_a_tab_that_was_hidden_during_a_restart_asks_again(page, server):
    info = {**server.client.get("/info").json(), "model": "successor"}
    page.route("**/info", lambda route: route.fulfill(json=info))
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator("#model")).to_have_text("successor")
