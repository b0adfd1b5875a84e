"""`tokenwell check` loads a model, generates a few tokens, and reports how the model runs here."""

import contextlib
import json
import platform
import sys
import time
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

import psutil

from server import VERSION
from server.commands.loading import load_workers
from server.settings import CheckSettings
from worker.api import GenerateRequest, Json, TokenwellError, format_size

if TYPE_CHECKING:  # Importing it imports torch, which takes seconds.
    from worker.api.model_worker import ModelWorker

_SAMPLE_PROMPT = "The capital of France is"
_SAMPLE_TOKENS = 24


def check(settings: CheckSettings) -> int:
    """Print the report. Return 0 if the model can be served, by whatever runner, and 1 if not."""
    report: Json = {"ok": True, "model": settings.model_path, "versions": _versions()}
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A checkpoint's own code may print.
            report |= _load_and_measure(settings)
    except TokenwellError as error:
        if not settings.as_json:
            raise
        report |= {"ok": False, "error": str(error)}

    if settings.as_json:
        print(json.dumps(report, indent=2))
    else:
        print(_format_table(_table_rows(report)))
    return 0 if report["ok"] else 1


def _load_and_measure(settings: CheckSettings) -> Json:
    """Return the model's info and the memory in use. A model that generates also gives a sample."""
    [(worker, _)] = load_workers(settings)
    with worker:
        sample = _generate_sample(worker) if worker.info.task == "generate" else {}
        resident_bytes = psutil.Process().memory_info().rss
        return {**asdict(worker.info), "resident_bytes": resident_bytes, **sample}


def _generate_sample(worker: "ModelWorker") -> Json:
    request = GenerateRequest.parse(
        {
            "prompt": _SAMPLE_PROMPT,
            "max_new_tokens": _SAMPLE_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
        }
    )
    sample = _SAMPLE_PROMPT
    arrival_times = []
    for token in worker.generate(request):
        arrival_times.append(time.perf_counter())
        sample += token.text

    decode_seconds = arrival_times[-1] - arrival_times[0]
    tokens_per_second = None
    if decode_seconds:
        tokens_per_second = round((len(arrival_times) - 1) / decode_seconds, 1)
    return {"tokens_per_second": tokens_per_second, "sample": sample}


def _versions() -> dict[str, str]:
    versions = {
        "tokenwell": VERSION,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }
    for package in ("torch", "transformers", "bitsandbytes", "triton"):
        with contextlib.suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def _table_rows(report: Json) -> list[tuple[str, str]]:
    """Return the report as pairs of a label and a value, for people to read."""
    model = report["model"]
    if report["revision"]:
        model += f" at {report['revision']}"
    dtype = report["dtype"]
    if report["quantized_by"]:
        dtype += f" (saved by {report['quantized_by']})"
    rows = [
        ("model", model),
        ("type", f"{dtype} on {report['device']}, {report['kernels']} kernels"),
    ]
    for adapter in report["adapters"]:
        rows.append(("adapter", adapter))
    for gpu in report["gpus"]:
        rows.append(("gpu", gpu))

    versions = ", ".join(f"{name} {value}" for name, value in report["versions"].items())
    batching = f"up to {report['max_batch_size']}" if report["batching"] else "one per forward"
    memory = (
        f"weights {format_size(report['weight_bytes'])}, "
        f"cache up to {format_size(report['cache_bytes'])}, "
        f"resident {format_size(report['resident_bytes'])}"
    )
    rows += [
        ("versions", versions),
        ("shims", ", ".join(report["shims"]) or "none"),
        ("runner", f"{report['runner']} ({report['runner_reason']})"),
        ("batching", batching),
        ("prefix reuse", "yes" if report["prefix_reuse"] else "no"),
        ("chat template", report["chat_template"]),
        ("tool calls", report["tool_calls"]),
        ("reasoning", report["reasoning"]),
        ("images", "yes" if report["takes_images"] else f"no ({report['images_reason']})"),
        ("context", f"{report['context_length']} tokens"),
        ("memory", memory),
    ]
    for startup_check in report["checks"]:
        verdict = "yes" if startup_check["passed"] else "NO"
        rows.append((startup_check["name"], f"{verdict} ({startup_check['detail']})"))

    if report["task"] != "generate":
        return rows
    terminal_has_unicode = sys.stdout.encoding.startswith("utf")
    rows.append(("speed", f"{report['tokens_per_second']} tokens/s"))
    rows.append(("sample", json.dumps(report["sample"], ensure_ascii=not terminal_has_unicode)))
    return rows


def _format_table(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {value}" for label, value in rows)
