"""What a user does on the playground's page, and what they see there."""

from playwright.sync_api import expect

PHONE = {"width": 390, "height": 844}
# The browser resolves this name to 127.0.0.1, but does not trust it as it does that address.
PLAIN_HTTP_HOST = "playground.test"


def open_tab(context, server):
    page = context.new_page()
    page.goto(server.url)
    expect(page.locator("#details")).to_contain_text("fused")
    return page


def box(page):
    return page.get_by_label("Prompt", exact=True)


def choice(page, name):
    return page.get_by_role("radio", name=name, exact=True)


def buttons(page, name):
    return page.get_by_role("button", name=name, exact=True)


def texts(page):
    return page.locator(".user:visible, .assistant .text, .raw .text")


def titles(page):
    return page.locator("#chat-list .title")


def centre(locator):
    place = locator.bounding_box()
    return place["x"] + place["width"] / 2, place["y"] + place["height"] / 2


def press(page, name):
    buttons(page, name).last.click()


def send(page, text):
    box(page).fill(text)
    page.keyboard.press("Control+Enter")


def wait_for_drawing(page):
    page.evaluate("new Promise(requestAnimationFrame)")


def wait_for_reply(page):
    wait_for_drawing(page)
    expect(buttons(page, "Send")).to_be_enabled()
    wait_for_drawing(page)


def exchange(page, server, text, reply):
    server.tap.say(reply)
    send(page, text)
    wait_for_reply(page)


def copied(page, name):
    press(page, name)
    expect(buttons(page, "Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")
