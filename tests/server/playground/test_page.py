"""The playground, in headless Chromium."""

import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import wait_for

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
def page(server):
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        page, urls = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        expect(page.locator("#details")).to_contain_text("fused")
        yield page
        browser.close()
    assert all(url.startswith(server.url) for url in urls)


def send(page, text):
    page.get_by_label("Prompt", exact=True).fill(text)
    page.keyboard.press("Control+Enter")


def test_output_is_text_and_history_is_kept(page, server):
    markup = "<script>document.title='x'</script><img src=x onerror=\"document.title='x'\">"
    server.tap.say(markup)
    send(page, "It's <b>me</b>")
    expect(page.locator(".assistant")).to_have_text(markup)
    expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator("#speed")).to_contain_text("tokens/s")
    expect(page.locator(".token").first).to_have_attribute("data-note", "44 · 100%")
    assert (page.title(), page.locator("#log :is(script, img, b)").count()) == ("Tokenwell", 0)

    page.get_by_label("Prompt", exact=True).fill("Again")
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.locator("#curl")).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert command.count('"role"') == 3
    assert b'"finish_reason": "stop"' in subprocess.check_output(["sh", "-c", command])


def test_streams_and_stops(page, server):
    page.get_by_label("Raw prompt").check()
    server.tap.say("one two three four")
    server.tap.hold()
    send(page, "Count: ")
    expect(page.locator("#send")).to_have_text("Stop")
    server.tap.allow(2)
    expect(page.locator(".raw")).to_have_text("Count: one two")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#send")).to_have_text("Send")
    wait_for(lambda: server.server.state.open_requests == 0)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_error_is_shown_and_the_message_kept_on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    send(page, "a " * 3000)
    expect(page.get_by_role("alert")).to_contain_text("the context holds 2048")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("a " * 3000)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
