"""`tokenwell check`: does this model work here, and how?"""

import contextlib
import json
import platform
import sys
import time
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import psutil

from server import VERSION
from server.commands.process import load_worker
from server.settings import CheckSettings
from worker.api import GenerateRequest, TokenwellError, format_size

_PROMPT = "The capital of France is"
_SAMPLE_TOKENS = 24


def check(settings: CheckSettings) -> int:
    """0 if the model serves, by whatever path; 1 if it does not."""
    report: dict[str, Any] = {"ok": True, "model": settings.model_path, "versions": _versions()}
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a checkpoint's code may print
            report |= _measure(settings)
    except TokenwellError as error:
        if not settings.as_json:
            raise
        report |= {"ok": False, "error": str(error)}
    print(json.dumps(report, indent=2) if settings.as_json else _table(report))
    return 0 if report["ok"] else 1


def _measure(settings: CheckSettings) -> dict[str, Any]:
    with load_worker(settings) as worker:
        body = {"prompt": _PROMPT, "max_new_tokens": _SAMPLE_TOKENS, "temperature": 0}
        events = worker.generate(GenerateRequest.parse({**body, "ignore_eos": True}))
        timed = [(time.perf_counter(), event.text) for event in events]
        seconds = timed[-1][0] - timed[0][0]
        return {
            **asdict(worker.info),
            "resident_bytes": psutil.Process().memory_info().rss,
            "tokens_per_second": round((len(timed) - 1) / seconds, 1) if seconds else None,
            "sample": _PROMPT + "".join(text for _, text in timed),
        }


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


def _table(r: dict[str, Any]) -> str:
    sizes = [format_size(r[key]) for key in ("weight_bytes", "cache_bytes", "resident_bytes")]
    saved = f" (saved by {r['quantized_by']})" if r["quantized_by"] else ""
    rows = [
        ("model", r["model"] + (f" at {r['revision']}" if r["revision"] else "")),
        (
            "type",
            f"{r['dtype']}{saved} on {r['device']}, {r['kernels']} kernels",
        ),
        *(("adapter", name) for name in r["adapters"]),
        *(("gpu", gpu) for gpu in r["gpus"]),
        ("versions", ", ".join(f"{name} {value}" for name, value in r["versions"].items())),
        ("shims", ", ".join(r["shims"]) or "none"),
        ("runner", f"{r['runner']} ({r['runner_reason']})"),
        ("batching", f"up to {r['max_batch_size']}" if r["batching"] else "one per forward"),
        ("prefix reuse", "yes" if r["prefix_reuse"] else "no"),
        ("chat template", r["chat_template"]),
        ("tool calls", r["tool_calls"]),
        ("reasoning", r["reasoning"]),
        ("context", f"{r['context_length']} tokens"),
        ("memory", "weights {}, cache up to {}, resident {}".format(*sizes)),
        *((c["name"], f"{'yes' if c['passed'] else 'NO'} ({c['detail']})") for c in r["checks"]),
        ("speed", f"{r['tokens_per_second']} tokens/s"),
        ("sample", json.dumps(r["sample"], ensure_ascii=not sys.stdout.encoding.startswith("utf"))),
    ]
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)
