"""These helpers act on the playground's page as a user would, and find what the user sees."""

from playwright.sync_api import expect

DESKTOP = {"width": 1280, "height": 720}
PHONE = {"width": 390, "height": 844}
# The browser resolves this name to 127.0.0.1, but does not trust it as it does that address.
PLAIN_HTTP_HOST = "playground.test"


def load_playground(page, server):
    """Load the playground, and wait until it shows the model's details."""
    page.goto(server.url)
    expect(page.locator("#details")).to_contain_text("fused")


def open_tab(context, server):
    page = context.new_page()
    load_playground(page, server)
    return page


def message_box(page):
    return page.get_by_label("Prompt", exact=True)


def radio(page, name):
    return page.get_by_role("radio", name=name, exact=True)


def buttons(page, name):
    return page.get_by_role("button", name=name, exact=True)


def turn_texts(page):
    return page.locator(".user:visible, .assistant .text, .raw .text")


def chat_titles(page):
    return page.locator("#chat-list .title")


def center(locator):
    place = locator.bounding_box()
    return place["x"] + place["width"] / 2, place["y"] + place["height"] / 2


def press(page, name):
    buttons(page, name).last.click()


def send(page, text):
    message_box(page).fill(text)
    page.keyboard.press("Control+Enter")


def wait_for_drawing(page):
    page.evaluate("new Promise(requestAnimationFrame)")


def wait_for_reply(page):
    """Wait until the reply has ended, and the server has rendered all of its Markdown."""
    wait_for_drawing(page)
    expect(buttons(page, "Send")).to_be_enabled()
    wait_for_drawing(page)
    expect(page.locator("#log")).to_have_attribute("aria-busy", "false")


def exchange(page, server, text, reply):
    """Send a message, make the model answer with `reply`, and wait until that is drawn."""
    server.tap.say(reply)
    send(page, text)
    wait_for_reply(page)


def press_and_read_clipboard(page, name):
    """Press a button that copies something, and return the text on the clipboard."""
    press(page, name)
    expect(buttons(page, "Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")
