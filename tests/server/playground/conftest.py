"""These fixtures run headless Chromium, which can reach only the server under test."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.playground.browsing import DESKTOP, PLAIN_HTTP_HOST, load_playground
from tests.support import PATIENCE

OFFLINE_FLAGS = [
    f"--host-resolver-rules=MAP {PLAIN_HTTP_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
LOCAL_URL_PREFIXES = ("http://127.0.0.1:", f"http://{PLAIN_HTTP_HOST}:", "data:", "blob:")
expect.set_options(timeout=PATIENCE * 250)


@pytest.fixture(scope="package")
def profile():
    """All tests share a profile and its window, which cost more to open than most tests to run."""
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=[*OFFLINE_FLAGS, "--disable-gpu"]
        )
        permissions = ["clipboard-read", "clipboard-write"]
        context = browser.new_context(viewport=DESKTOP, permissions=permissions, has_touch=True)
        yield context, context.new_cdp_session(context.new_page())


@pytest.fixture
def context(profile):
    """Yield the profile with empty storage. No tab may throw, or load from another host."""
    context, devtools = profile
    urls = []
    errors = []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "weberror": lambda thrown: errors.append(thrown.error),
    }
    for event, listener in listeners.items():
        context.on(event, listener)
    yield context
    for page in context.pages[1:]:
        page.goto("about:blank")  # A tab saves as it leaves, and close() does not wait for that.
        page.close()
    for event, listener in listeners.items():
        context.remove_listener(event, listener)
    for origin in {"/".join(url.split("/")[:3]) for url in urls if url.startswith("http")}:
        devtools.send("Storage.clearDataForOrigin", {"origin": origin, "storageTypes": "all"})
    assert [url for url in urls if not url.startswith(LOCAL_URL_PREFIXES)] == []
    assert errors == []


@pytest.fixture
def blank_page(context):
    """Return a new tab that has loaded nothing."""
    return context.new_page()


@pytest.fixture
def page(context, server):
    """Yield a tab with the playground. Tests share it, because a new tab starts a new process."""
    tab = context.pages[0]
    load_playground(tab, server)
    yield tab
    tab.unroute_all()
    tab.goto(f"{server.url}/health")  # This page has the same origin, and saves nothing.
    tab.evaluate("sessionStorage.clear()")
    tab.set_viewport_size(DESKTOP)
