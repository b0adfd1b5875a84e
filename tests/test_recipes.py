"""Each recipe of docs/recipes.md runs as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.live import serving
from tests.support import ROOT
from tests.test_docs import DOCS, DOCUMENTED_URL, EXAMPLE
from tests.worker.lora.test_lora import ALL_LINEAR, train

pytestmark = pytest.mark.slow
SECTIONS = dict(
    section.split("\n", 1) for section in (DOCS / "recipes.md").read_text("utf-8").split("\n## ")
)


@pytest.fixture
def run(tmp_path, capsys):
    """Return a function that runs the recipe under a heading, and returns what it prints."""

    def run_recipe(heading, url=""):
        [(language, code, _)] = EXAMPLE.findall(SECTIONS[heading])
        code = code.replace(DOCUMENTED_URL, url).replace("curl ", "curl --fail --silent ")
        if language == "python":
            exec(code, {"__name__": "__main__"})
            return capsys.readouterr().out
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "HF_DATASETS_CACHE": str(tmp_path),
            "HF_DATASETS_OFFLINE": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        return subprocess.check_output(
            ["sh", "-ec", code], cwd=tmp_path, env=environment, encoding="utf-8"
        )

    return run_recipe


def test_retrieval(run, app_server):
    source, answer = run("Retrieval", app_server.url).split("\n", 1)
    assert source == "Source: The well is 42 metres deep."
    assert "well" in answer


def test_an_agent(run):
    with serving("ibm-granite/granite-4.0-350m", dtype="int8") as live:
        assert "42" in run("An agent", live.url)


@pytest.mark.extended
def test_a_bulk_job(run):
    output = run("A bulk job")
    assert output.count('"status_code": 200') == 2
    assert "Paris" in output


@pytest.mark.extended
def test_lm_eval(run, app_server):
    assert re.search(r"capitals.*acc *\|.*?\| *1(\.0)? *\|", run("lm-eval", app_server.url))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_swapping_a_fine_tune(run, small_llama, tmp_path):
    for step in (500, 900):
        train(small_llama, tmp_path / f"checkpoint-{step}", seed=step, **ALL_LINEAR)
    with serving(small_llama, lora_dir=tmp_path) as live:
        output = run("Swapping a fine-tune", live.url)
    assert output.count("Success") == 3
    assert '"model":"support"' in output
