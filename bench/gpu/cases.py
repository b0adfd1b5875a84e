"""This is what the stages of `python -m bench.gpu` share: their flags, and how a case is run."""

import argparse
import importlib.util
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple

_TRACEBACK_FRAMES = 6


class Case(NamedTuple):
    """A case raises if it fails. It may return what it has measured."""

    name: str
    run: Callable[[], str | None]
    needs: tuple[str, ...] = ()  # These are packages beyond torch, Triton and transformers.


def add_stage_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--dtypes", nargs="+", default=["int4", "bfloat16"], help="for the clients")
    parser.add_argument("--new-tokens", type=int, default=64, help="for each client")
    parser.add_argument(
        "--folder", default=tempfile.gettempdir(), help="a folder with 21 GB free, for a checkpoint"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="use simulated GPUs, and make the 9B model tiny"
    )


def stage_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    add_stage_flags(parser)
    return parser.parse_args()


def run_cases(cases: Iterable[Case]) -> None:
    """Print the outcome of each case, and exit with an error if any has failed."""
    has_failed = False
    for case in cases:
        missing = [package for package in case.needs if importlib.util.find_spec(package) is None]
        if missing:
            print(f"skipped: {case.name}, which needs {', '.join(missing)}")
            continue
        started_at = time.monotonic()
        try:
            details = case.run()
        except Exception:
            has_failed = True
            print(f"FAILED: {case.name}\n{traceback.format_exc(limit=-_TRACEBACK_FRAMES)}")
            continue
        print(f"ok: {case.name} ({time.monotonic() - started_at:.1f} s)")
        for line in (details or "").splitlines():
            print(f"  {line}")
    sys.exit(int(has_failed))
