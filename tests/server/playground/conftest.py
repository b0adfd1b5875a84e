"""Headless Chromium, which can reach only the server."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.playground.browsing import PLAIN_HTTP_HOST, open_tab
from tests.support import PATIENCE

OFFLINE = [
    f"--host-resolver-rules=MAP {PLAIN_HTTP_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
LOCAL = ("http://127.0.0.1:", f"http://{PLAIN_HTTP_HOST}:", "data:", "blob:")
expect.set_options(timeout=PATIENCE * 250)


@pytest.fixture(scope="package")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def context(browser):
    """A browser profile. None of its tabs may throw, or load anything from elsewhere."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], has_touch=True)
    urls = []
    errors = []
    context.on("request", lambda request: urls.append(request.url))
    context.on("weberror", lambda thrown: errors.append(thrown.error))
    yield context
    context.close()
    assert [url for url in urls if not url.startswith(LOCAL)] == []
    assert errors == []


@pytest.fixture
def blank(context):
    return context.new_page()


@pytest.fixture
def page(context, server):
    return open_tab(context, server)
