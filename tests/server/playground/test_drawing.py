"""The playground draws a reply while it waits, while it streams, and where it has code."""

import json

import pytest
from playwright.sync_api import expect

from tests.server.playground.browsing import (
    buttons,
    center,
    exchange,
    message_box,
    send,
    turn_texts,
    wait_for_drawing,
    wait_for_reply,
)
from tests.support import wait_for

pytestmark = pytest.mark.slow

SELECT_WORD = """(element, word) => {
  const text = document.createTreeWalker(element, NodeFilter.SHOW_TEXT).nextNode();
  const start = text.data.indexOf(word);
  getSelection().setBaseAndExtent(text, start, text, start + word.length);
}"""

COUNT_CHANGES = """() => {
  window.changes = 0;
  const observer = new MutationObserver((records) => (window.changes += records.length));
  const options = { subtree: true, childList: true, characterData: true };
  observer.observe(document.getElementById("speed"), options);
  window.frameCount = 0;
  const count = () => requestAnimationFrame(() => { window.frameCount += 1; count(); });
  count();
}"""

HIGHLIGHT = """async ([language, text]) => {
  const { highlight } = await import("./assets/highlight.js");
  const code = document.createElement("code");
  code.textContent = text;
  highlight(code, language);
  const spans = [...code.children].map((span) => `${span.className.slice(5)} ${span.textContent}`);
  return [code.textContent, spans];
}"""

SAMPLES = [
    (
        "Python",
        'if x: f("#", 1.5) # <b>',
        ["keyword if", "name f", 'string "#"', "number 1.5", "comment # <b>"],
    ),
    ("py", 'x2 = """a\nif', ['string """a\nif']),
    ("js", "let é = `a\n//` /* b\nc */", ["keyword let", "string `a\n//`", "comment /* b\nc */"]),
    ("rust", "fn f<'a>(c: &'a u8) { 'x' }", ["keyword fn", "string 'x'"]),
    ("sh", "echo $HOME a#b --if # c", ["keyword echo", "name $HOME", "comment # c"]),
    ("sql", "Select 'a' -- b", ["keyword Select", "string 'a'", "comment -- b"]),
    ("html", '<img src="x">it\'s &amp;', ["keyword img", 'string "x"']),
    ("yaml", "max-size: 2", ["name max-size", "number 2"]),
    ("constructor", "if 1", []),
]


def allow_text(server, text):
    """Let a held reply grow by this text. It must repeat nothing, or a draft would run ahead."""
    tokens = server.post("/tokenize", prompt=text, add_special_tokens=False).json()["count"]
    server.tap.allow(tokens)


def test_waiting_is_shown_in_place_of_the_last_timings(page, server):
    exchange(page, server, "One", "a b")
    expect(page.locator("#speed")).to_contain_text("First token")
    server.tap.hold()
    send(page, "Two")
    expect(page.locator(".note").last).to_have_text("Waiting for the first token…")
    expect(page.locator("#speed")).to_contain_text("Waiting")
    server.tap.release()
    expect(page.locator("#speed")).to_contain_text("3 tokens")
    expect(page.locator(".note").last).to_be_hidden()


def test_a_click_and_a_selection_survive_streaming(page, server):
    page.set_viewport_size({"width": 1100, "height": 480})  # so that the reply has to scroll
    parts = [
        "```py\nx = 1",
        "\npass\n```\n\n- alpha beta",
        " gamma\n\n- delta" + "\n\nline" * 8,
        "\n\nend",
    ]
    server.tap.say("".join(parts))
    server.tap.hold()
    send(page, "Go")
    expect(buttons(page, "Stop")).to_be_enabled()
    allow_text(server, parts[0])
    expect(page.locator("pre code")).to_have_text("x = 1")

    page.mouse.move(*center(buttons(page, "Copy code")))
    page.mouse.down()
    allow_text(server, parts[1])
    wait_for_drawing(page)
    page.mouse.up()
    wait_for(lambda: page.evaluate("navigator.clipboard.readText()") == "x = 1")

    expect(page.locator(".markdown li")).to_have_text("alpha beta")
    page.locator(".markdown li p").evaluate(SELECT_WORD, "beta")
    server.tap.release()
    wait_for_reply(page)
    expect(page.locator(".markdown > p").last).to_have_text("end")
    assert page.evaluate("String(getSelection())") == "beta"
    expect(page.locator("pre button")).to_be_focused()


def test_regenerate_keeps_the_focus_and_a_late_stop_sends_nothing(page, server):
    exchange(page, server, "One", "a")
    message_box(page).fill("Unsent")
    server.tap.say("b")
    server.tap.hold()
    buttons(page, "Regenerate").press("Enter")
    expect(buttons(page, "Stop")).to_be_enabled()
    stop = center(buttons(page, "Stop"))
    server.tap.release()
    wait_for_reply(page)
    expect(buttons(page, "Regenerate")).to_be_focused()

    page.mouse.click(*stop)
    wait_for_drawing(page)
    expect(message_box(page)).to_have_value("Unsent")
    expect(turn_texts(page)).to_have_text(["One", "b"])


def test_a_burst_of_tokens_is_drawn_once_a_frame(page):
    score = {"id": 1, "token": "a", "logprob": 0}
    token = {"delta": {"content": "a"}, "logprobs": {"content": [score]}}
    choices = [token] * 2000 + [{"delta": {}, "finish_reason": "stop"}]
    burst = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=burst))
    page.evaluate(COUNT_CHANGES)
    send(page, "Go")
    expect(page.locator("#speed")).to_contain_text("2000 tokens")
    changes, frames = page.evaluate("[window.changes, window.frameCount]")
    assert 0 < changes <= frames + 1


def test_the_log_is_busy_until_the_last_words_are_rendered(page, server):
    held = []
    page.route("**/markdown", lambda route: held.append(route))
    server.tap.say("*a*")
    send(page, "Go")
    expect(page.locator("#speed")).to_contain_text("First token")
    expect(buttons(page, "Send")).to_be_enabled()
    wait_for_drawing(page)
    assert page.locator("#log").get_attribute("aria-busy") == "true"
    page.unroute("**/markdown")
    wait_for_reply(page)
    assert page.locator(".markdown em").all_text_contents() == ["a"]


def test_code_is_colored_and_stays_text(page, server):
    code = "def f():\n    return '<img src=x>'"
    exchange(page, server, "Code", f'```python\n{code}\n```\n```"><b>x\nif\n```')
    expect(page.locator(".code-keyword")).to_have_text(["def", "return"])
    expect(page.locator("pre code")).to_have_count(2)
    assert page.locator("pre code").all_text_contents() == [f"{code}\n", "if\n"]
    assert page.locator("#log :is(img, b)").count() == 0
    colors = page.locator("pre code, pre span").evaluate_all(
        "all => all.map(element => getComputedStyle(element).color)"
    )
    assert len(set(colors)) == 4  # plain, keyword, name and string

    for language, text, spans in SAMPLES:
        assert page.evaluate(HIGHLIGHT, [language, text]) == [text, spans]
