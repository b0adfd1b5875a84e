"""Measure a first and a second start of the server, up to its first token, beside its imports.

    python -m bench.startup --model-path HuggingFaceTB/SmolLM2-360M-Instruct --dtype int4

Any flag but --rounds goes to the server. Each round has an empty disk cache of its own.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

import psutil

from bench.client import Target
from bench.process import server_process

# Exiting at once leaves the interpreter's shutdown out of the time.
_IMPORTS = "import os, server.commands.serve, worker.api.model_worker; os._exit(0)"


def time_imports() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", _IMPORTS], check=True)
    return time.perf_counter() - start


def time_start(flags: list[str]) -> tuple[float, float]:
    """Return the seconds from launching a server to its first token, and its resident megabytes."""
    start = time.perf_counter()
    with server_process("server", *flags) as server:
        target = Target("ours", f"{server.url}/v1/completions")
        timing = asyncio.run(target.generate("The capital of France is", max_tokens=1))
        return timing.arrivals[0] - start, psutil.Process(server.pid).memory_info().rss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--rounds", type=int, default=9)
    arguments, flags = parser.parse_known_args()

    rounds: dict[str, list[float]] = defaultdict(list)
    for _ in range(arguments.rounds):
        rounds["imports alone, s"].append(time_imports())
        with tempfile.TemporaryDirectory() as folder:
            for name in ("first start", "second start"):
                seconds, megabytes = time_start([*flags, "--disk-cache-dir", folder])
                rounds[f"{name}, s"].append(seconds)
                rounds[f"{name}, resident MB"].append(megabytes)
    medians = {name: statistics.median(values) for name, values in rounds.items()}
    for name, values in rounds.items():
        print(f"{name:<26} {medians[name]:.1f} (rounds {min(values):.1f} to {max(values):.1f})")
    second = medians["second start, s"]
    print(f"second start / imports {second / medians['imports alone, s']:.2f}")
    print(f"second start / first start {second / medians['first start, s']:.2f}")


if __name__ == "__main__":
    main()
