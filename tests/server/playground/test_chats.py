"""No chat and no turn is lost: to another tab, to an edit, to an upgrade or to full storage."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.server.playground.browsing import (
    PHONE,
    buttons,
    chat_titles,
    exchange,
    message_box,
    open_tab,
    press,
    radio,
    send,
    turn_texts,
    wait_for_reply,
)

pytestmark = pytest.mark.slow

# This is a real tab's sessionStorage in the legacy format of one chat. Never rewrite the file.
SINGLE_CHAT = json.loads(Path(__file__).with_name("single_chat.json").read_text())
SINGLE_CHAT_KEY = "tokenwell /"

FILL_STORAGE = """() => {
  for (let size = 1 << 22; size >= 1; size /= 2) {
    try {
      localStorage.setItem(`filler ${localStorage.length}`, "x".repeat(size));
    } catch {}
  }
}"""


def open_chat(page, title):
    chat_titles(page).get_by_text(title, exact=True).click()


def store_single_chat(page, server, storage, state):
    page.goto(f"{server.url}/health")
    entry = [SINGLE_CHAT_KEY, json.dumps(state)]
    page.evaluate(f"([key, value]) => {storage}.setItem(key, value)", entry)


def test_a_reloaded_tab_loses_no_chat_of_a_closed_one(context, page, server):
    exchange(page, server, "Apples", "a")
    other = open_tab(context, server)
    exchange(other, server, "More", "b")
    press(other, "New chat")
    other.get_by_label("System prompt").fill("Be brief.")
    exchange(other, server, "Pears", "c")
    other.close()

    page.reload()
    expect(turn_texts(page)).to_have_text(["Apples", "a", "More", "b"])
    expect(chat_titles(page)).to_have_text(["Pears", "Apples"])
    expect(turn_texts(open_tab(context, server))).to_have_text(["Pears", "c"])

    page.set_viewport_size(PHONE)
    press(page, "Chats")
    open_chat(page, "Pears")
    expect(turn_texts(page)).to_have_text(["Pears", "c"])
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(chat_titles(page).first).to_be_hidden()


def test_two_tabs_that_change_one_chat_each_keep_their_own(context, page, server):
    exchange(page, server, "Apples", "a")
    other = open_tab(context, server)
    press(other, "Clear")
    exchange(other, server, "Pears", "b")
    expect(chat_titles(page)).to_have_text(["Pears", "Apples"])
    expect(turn_texts(page)).to_have_text(["Apples", "a"])

    open_chat(other, "Apples")
    server.tap.say("c")
    server.tap.hold()
    send(page, "Red?")
    send(other, "Green?")
    server.tap.release()
    for tab, question in ((page, "Red?"), (other, "Green?")):
        wait_for_reply(tab)
        tab.reload()
        expect(turn_texts(tab)).to_have_text(["Apples", "a", question, "c"])
    expect(chat_titles(other)).to_have_text(["Apples", "Apples", "Pears"])


def test_a_reply_goes_to_its_own_chat_and_a_deleted_chat_can_be_restored(page, server):
    server.tap.say("one two")
    server.tap.hold()
    send(page, "Count")
    press(page, "New chat")
    server.tap.release()
    wait_for_reply(page)
    expect(turn_texts(page)).to_have_count(0)

    press(page, "Delete chat: Count")
    expect(buttons(page, "Restore chat: Count")).to_be_visible()
    assert "Count" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    press(page, "Restore chat: Count")
    page.reload()
    open_chat(page, "Count")
    expect(turn_texts(page)).to_have_text(["Count", "one two"])


def test_undo_and_redo_reach_every_version(page, server):
    whole = []
    for question, answer in zip("1234", "abcd", strict=True):
        exchange(page, server, question, answer)
        whole += [question, answer]
    for answer in "xy":
        server.tap.say(answer)
        buttons(page, "Regenerate").first.click()
        wait_for_reply(page)
    exchange(page, server, "5", "z")
    page.reload()
    press(page, "Undo")
    expect(turn_texts(page)).to_have_text(["1", "x"])
    press(page, "Undo")
    expect(turn_texts(page)).to_have_text(whole)

    buttons(page, "Delete").first.dblclick(delay=40)
    expect(turn_texts(page)).to_have_text(whole[2:])
    press(page, "Undo")
    expect(turn_texts(page)).to_have_text(whole)
    press(page, "Undo")  # what was undone before the deletion is still there
    expect(turn_texts(page)).to_have_text(["1", "y", "5", "z"])
    press(page, "Redo")
    expect(turn_texts(page)).to_have_text(whole)


def test_a_chat_in_the_legacy_format_opens_whole(context, blank_page, server):
    page = blank_page
    fields = {name: value for name, value in SINGLE_CHAT["fields"].items() if name != "key"}
    store_single_chat(page, server, "localStorage", {**SINGLE_CHAT, "fields": fields})
    page.goto(server.url)
    page.reload()
    expect(chat_titles(page)).to_have_text(["Name a river."])
    expect(message_box(page)).to_have_value("Unsent")
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(page.get_by_label("New tokens")).to_have_value("3")
    expect(page.get_by_label("Edited message")).to_have_value("Name a sea.")
    press(page, "Cancel")
    expect(turn_texts(page)).to_have_text(["Name a river.", "The Amazon River"])
    expect(page.locator(".note")).to_contain_text("cut at its limit")
    press(page, "Undo")
    press(page, "Cancel")
    exchange(page, server, "More", "Yes")
    undone = ["Name a river.", "The Amazon River", "And a lake?", "The Great Lakes"]
    expect(turn_texts(page)).to_have_text([*undone, "More", "Yes"])
    radio(page, "Raw prompt").check()
    expect(turn_texts(page)).to_have_text(["One, two, three, four"])
    radio(page, "Tokens").check()
    expect(page.locator(".token").first).to_have_attribute("data-note", "1296 · 38%")

    # Another tab was open across the upgrade, with a chat of its own that was too large for scores.
    turns = [{"role": "user", "content": "Mine"}, {"role": "assistant", "content": "Yours"}]
    own = {"turns": {"chat": turns, "raw": []}, "drafts": {}, "fields": SINGLE_CHAT["fields"]}
    other = context.new_page()
    store_single_chat(other, server, "localStorage", {**SINGLE_CHAT, "fields": fields})
    store_single_chat(other, server, "sessionStorage", own)
    other.goto(server.url)
    expect(turn_texts(other)).to_have_text(["Mine", "Yours"])
    expect(chat_titles(other)).to_have_text(["Mine", "Name a river."])
    expect(other.get_by_label("API key")).to_have_value("secret")
    assert "secret" not in other.evaluate("JSON.stringify(localStorage)")
    open_chat(other, "Name a river.")
    expect(turn_texts(other).last).to_have_text("Yes")


def test_full_storage_drops_logprobs_first_and_is_then_reported(page, server):
    long_reply = "word" + " word" * 60
    exchange(page, server, "Old", long_reply)
    press(page, "New chat")
    page.evaluate(FILL_STORAGE)
    exchange(page, server, "New", "a")
    page.reload()
    expect(chat_titles(page)).to_have_text(["New", "Old"])
    radio(page, "Tokens").check()
    expect(page.locator(".token").first).to_have_text("a")
    open_chat(page, "Old")
    expect(page.locator(".token")).to_have_count(0)
    expect(turn_texts(page)).to_have_text(["Old", long_reply])

    press(page, "New chat")
    page.evaluate(FILL_STORAGE)
    exchange(page, server, "Refused " * 50, "b")
    expect(page.get_by_role("alert")).to_contain_text("will not store this chat")
    expect(chat_titles(page)).to_have_count(3)
