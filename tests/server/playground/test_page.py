"""The playground and /docs, in headless Chromium, which can reach only the server."""

import json
import shutil
import subprocess

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import save_file

from tests.live import command, process, serving
from tests.support import PATIENCE, wait_for

OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
expect.set_options(timeout=PATIENCE * 250)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def blank(browser):
    page, urls, errors = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", errors.append)
    yield page
    page.close()
    assert [
        url for url in urls if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))
    ] == []
    assert errors == []


@pytest.fixture
def page(blank, server):
    blank.goto(server.url)
    expect(blank.locator("#details")).to_contain_text("fused")
    return blank


def box(page):
    return page.get_by_label("Prompt", exact=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def send(page, text):
    box(page).fill(text)
    page.keyboard.press("Control+Enter")


def exchange(page, server, text, reply):
    server.tap.say(reply)
    count = page.locator(".actions").count()
    send(page, text)
    expect(page.locator(".actions")).to_have_count(
        count + 1 + page.get_by_label("Chat").is_checked()
    )


def texts(page):
    return page.locator(".user, .assistant .text, .raw .text")


def copied(page, name):
    press(page, name)
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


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
    expect(page.locator("#send")).to_have_text("Stop")
    page.keyboard.type("Second")
    page.keyboard.press("Escape")
    expect(box(page)).to_have_value("First\nSecond")
    page.reload()
    expect(box(page)).to_have_value("First\nSecond")
    send(page, "Third")
    page.reload()  # the request's failure may come before the page goes, or not
    expect(page.locator("#details")).to_contain_text("fused")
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
    page.get_by_label("Chat").check()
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
    page.get_by_label("Tokens", exact=True).check()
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


def test_a_key_an_adapter_and_the_api_page(blank, tiny_llama, tmp_path):
    pair = {
        "lm_head.lora_A.weight": torch.ones(1, 64),
        "lm_head.lora_B.weight": torch.ones(49216, 1),
    }
    save_file(pair, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 1}')
    with serving(tiny_llama, api_key="secret", lora={"tuned": tmp_path}) as live:
        page, seen = blank, set()
        page.goto(live.url)
        expect(page.get_by_role("alert")).to_contain_text("needs a key")
        for key, message in (("wrong", "key is wrong"), ("clé", "ASCII")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text(message)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        page.get_by_label("Adapter").select_option("tuned")
        page.reload()
        expect(page.get_by_label("Adapter")).to_have_value("tuned")
        live.tap.before = lambda chunks: seen.add(chunks[0].sequence.adapter)
        exchange(page, live, "Hi", "Hello")
        assert seen == {1}
        assert "secret" not in page.evaluate("JSON.stringify(localStorage)")

        page.get_by_role("link", name="API").click()
        expect(page.get_by_text("/v1/messages/count_tokens")).to_be_visible()
        press(page, "Authorize")
        page.locator(".auth-container input").fill("secret")
        page.locator(".auth-container .authorize").click()
        page.locator(".auth-container .btn-done").click()
        page.get_by_text("/info", exact=True).click()
        press(page, "Try it out")
        press(page, "Execute")
        expect(page.locator(".live-responses-table")).to_contain_text("fused")


def test_a_killed_server(blank, tiny_llama):
    page = blank
    with process(command("serve", tiny_llama, "--port", 0, "--max-model-len", "60k")) as (
        child,
        url,
    ):
        page.goto(url)
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("New tokens").fill("60000")
        send(page, "Hi")
        expect(page.locator(".token").first).to_be_attached()
        child.kill()
        expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
        expect(page.locator(".note")).to_contain_text("interrupted")
        expect(page.locator(".assistant .text")).not_to_be_empty()
        send(page, "Again")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        expect(box(page)).to_have_value("Again")
