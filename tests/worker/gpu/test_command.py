"""`python -m bench.gpu` runs on a machine that has only torch, Triton and transformers."""

import os
import subprocess
import sys

import pytest

from bench.gpu.__main__ import STAGES, Report, run_stage
from tests.support import ROOT

pytestmark = pytest.mark.slow

MISSING = ("accelerate", "bitsandbytes", "cachetools", "fastapi", "gguf", "llguidance", "psutil")
MISSING += ("pydantic", "pytest")


@pytest.fixture
def bare_environment(tmp_path):
    hiding = f"import sys; sys.modules.update(dict.fromkeys({MISSING}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    return {**os.environ, "PYTHONPATH": str(tmp_path)}


def test_every_stage_can_be_imported(bare_environment):
    modules = ", ".join(stage.module for stage in STAGES.values())
    subprocess.run(
        [sys.executable, "-c", f"import {modules}"], cwd=ROOT, env=bare_environment, check=True
    )


@pytest.mark.extended
def test_a_rehearsal(bare_environment, tmp_path):
    file = tmp_path / "report.md"
    command = [sys.executable, "-m", "bench.gpu", "--rehearse", "--report", file]
    subprocess.run(command, cwd=ROOT, env=bare_environment, check=True)
    report = file.read_text()
    assert "ok: a hybrid with experts on two GPUs" in report
    assert "skipped: NF4 of bitsandbytes, which needs bitsandbytes" in report


@pytest.mark.parametrize(
    ("ending", "seconds", "verdict"),
    [
        ("os.abort()", 60, "ended with status -6"),
        ("time.sleep(60)", 2, "stopped after its 2 seconds"),
    ],
)
def test_a_stage_that_crashes_or_hangs_keeps_its_lines(tmp_path, ending, seconds, verdict):
    code = f"import os, time; print('ok: the first case'); {ending}"
    with (tmp_path / "report.md").open("w") as file:
        assert not run_stage([sys.executable, "-u", "-c", code], seconds, Report(file))
        report = (tmp_path / "report.md").read_text()
    assert "ok: the first case" in report
    assert verdict in report
