"""Test and measure Tokenwell on a GPU, within eight minutes and without a network.

It needs only torch, Triton and transformers. Whatever needs another package is skipped by name.
Each line goes to the report as soon as it is known, and each stage runs in a process of its own,
so a crash loses nothing but the rest of that stage.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple, TextIO

from bench.gpu.cases import add_stage_flags

_ROOT = Path(__file__).parents[2]


class Stage(NamedTuple):
    """A stage is a module that prints its results."""

    title: str
    module: str
    ends_by: float  # It is stopped when this share of the whole time has passed.


STAGES = {
    "kernels": Stage("The kernels against their references", "tests.worker.gpu.kernel_cases", 0.3),
    "serving": Stage("Serving tiny models", "bench.gpu.serving", 0.55),
    "step": Stage("One decode step of a 9B model", "bench.gpu.step", 0.75),
    "clients": Stage("A 9B model beside transformers' generate", "bench.gpu.clients", 1.0),
}


class Report:
    """A report writes each line to the terminal and to the disk."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, line: str) -> None:
        print(line, flush=True)
        print(line, file=self._file, flush=True)
        os.fsync(self._file.fileno())


def run_stage(command: list[str], seconds: float, report: Report) -> bool:
    """Copy a process's output to the report. Return True if it ended well and in time."""
    with subprocess.Popen(
        command,
        cwd=_ROOT,
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        assert process.stdout is not None
        deadline = time.monotonic() + seconds
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        try:
            for line in process.stdout:
                report.write(f"    {line.rstrip()}")
        finally:
            timer.cancel()
    if time.monotonic() >= deadline:
        report.write(f"\nThe stage was stopped after its {seconds:.0f} seconds.")
    elif process.returncode:
        report.write(f"\nThe stage ended with status {process.returncode}.")
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_stage_flags(parser)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--seconds", type=float, default=465, help="the limit for all the stages")
    arguments = parser.parse_args()
    launcher = [sys.executable, "-u", "-m"]
    flags = ["--device", arguments.device]
    flags += ["--new-tokens", str(arguments.new_tokens), "--dtypes", *arguments.dtypes]
    if arguments.rehearse:
        launcher.append("tests.worker.gpu.rehearsal")
        flags.append("--rehearse")

    started_at = time.monotonic()
    failed = []
    with (
        arguments.report.open("w", encoding="utf-8") as file,
        # A stage that is stopped cannot delete its checkpoint, so this process owns the folder.
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
    ):
        flags += ["--folder", folder]
        report = Report(file)
        report.write("# Tokenwell on a GPU\n")
        if not run_stage([*launcher, "bench.gpu.machine", *flags], arguments.seconds, report):
            sys.exit(1)
        for name in arguments.stages:
            stage = STAGES[name]
            share = 1 if name == arguments.stages[-1] else stage.ends_by
            seconds = max(0, started_at + share * arguments.seconds - time.monotonic())
            report.write(f"\n## {stage.title}\n")
            if not run_stage([*launcher, stage.module, *flags], seconds, report):
                failed.append(name)
        verdict = (
            f"These stages did not pass: {', '.join(failed)}." if failed else "Nothing failed."
        )
        report.write(f"\n{verdict} It took {time.monotonic() - started_at:.0f} seconds.")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
