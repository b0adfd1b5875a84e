"""The docs' examples run, and their tables are complete."""

import json
import re
import subprocess
import sys

import pytest

from server.settings import QuantizeSettings, RaySettings
from tests.support import ROOT

API, LIBRARY = ((ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "library.md"))
EXAMPLES = re.findall(
    r"```(sh|python)\n(.*?)```(?:\n\n```json\n(.*?)```)?", API + LIBRARY, re.DOTALL
)


@pytest.mark.parametrize(("language", "code", "shown"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_example(smol_server, language, code, shown):
    code = code.replace("http://127.0.0.1:10000", smol_server.url)
    shell = ["sh", "-ec", code.replace("curl ", "curl --fail --silent ")]
    output = subprocess.check_output(
        shell if language == "sh" else [sys.executable, "-c", code], cwd=ROOT
    )
    assert output.strip() and b'"error_code": 1' not in output
    if shown:
        assert list(map(json.loads, output.splitlines())) == list(
            map(json.loads, shown.splitlines())
        )


def test_the_openapi_examples(smol_server):
    paths = smol_server.client.get("/openapi.json").json()["paths"]
    for path in [path for path in paths if "post" in paths[path]]:
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert smol_server.post(path, **example).status_code == 200


def test_every_flag_is_documented():
    text = "".join(
        (ROOT / "docs" / name).read_text("utf-8")
        for name in ("configuration.md", "deployment.md", "checkpoints.md")
    )
    assert [
        name
        for name in RaySettings.model_fields | QuantizeSettings.model_fields
        if f"`--{name.replace('_', '-')}`" not in text
    ] == []
