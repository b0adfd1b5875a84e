"""The manual's examples run, its links resolve, and it documents every flag."""

import json
import re
import subprocess

import pytest

from server.settings import BatchSettings, QuantizeSettings, RaySettings
from tests.support import ROOT

DOCS = ROOT / "docs"
DOCUMENTED_URL = "http://127.0.0.1:10000"
PAGES_WITH_EXAMPLES = ("api.md", "structured-output.md", "tool-calling.md", "library.md")
PAGES_WITH_FLAGS = ("configuration.md", "ray.md", "quantization.md")

# A fenced block of shell or Python, and the fenced block of JSON output that may follow it.
EXAMPLE = re.compile(r"```(sh|python)\n(.*?)```(?:\n\n```json\n(.*?)```)?", re.DOTALL)
# The target of a link within the repository, such as `](models.md#custom-code)`.
RELATIVE_LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)


def examples():
    found = []
    for page in PAGES_WITH_EXAMPLES:
        blocks = EXAMPLE.findall((DOCS / page).read_text("utf-8"))
        assert blocks, f"{page} has no example"
        for number, block in enumerate(blocks):
            found.append(pytest.param(*block, id=f"{page}-{number}"))
    return found


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def anchors(page):
    """Return the anchors that GitHub gives the headings of a Markdown file."""
    headings = HEADING.findall(page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(("language", "code", "documented_output"), examples())
def test_example(app_server, capsys, language, code, documented_output):
    code = code.replace(DOCUMENTED_URL, app_server.url)
    if language == "sh":
        script = code.replace("curl ", "curl --fail --silent ")
        output = subprocess.check_output(["sh", "-ec", script], cwd=ROOT, encoding="utf-8")
    else:
        # An example runs in this process, which saves importing torch or an SDK again.
        exec(code, {"__name__": "__main__"})
        output = capsys.readouterr().out
    assert output.strip()
    assert '"error_code": 1' not in output
    if documented_output:
        assert json_lines(output) == json_lines(documented_output)


def test_the_openapi_examples(app_server):
    paths = app_server.client.get("/openapi.json").json()["paths"]
    for path, operations in paths.items():
        if "post" in operations:
            example = operations["post"]["requestBody"]["content"]["application/json"]["example"]
            response = app_server.post(path, **example)
            # The routes for adapters parse a body before they say that they are turned off.
            assert response.status_code == (404 if "lora" in path else 200), response.text


def test_every_flag_is_documented():
    text = "".join((DOCS / page).read_text("utf-8") for page in PAGES_WITH_FLAGS)
    settings = BatchSettings.model_fields | RaySettings.model_fields | QuantizeSettings.model_fields
    flags = [f"--{name.replace('_', '-')}" for name in settings]
    assert [flag for flag in flags if f"`{flag}`" not in text] == []


def test_every_link_resolves():
    broken = []
    for page in [*ROOT.glob("*.md"), *DOCS.glob("*.md")]:
        for path, anchor in RELATIVE_LINK.findall(page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
